"""The warm parent. It runs in the ranks' Python, so it has the standard library alone, and relative imports.

It is started with the job's own command, and does its work while Python imports `sitecustomize`. A rank is a fork that
returns from that import, so the interpreter itself runs the script, with no frame of ours below it.
"""
