"""The functions of the Python API. Keyword options are those of the command line, with underscores."""
