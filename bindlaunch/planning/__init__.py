"""The one way from options to a plan that can be launched: `observe`, then `plan`, then `reserve`.

Only the first reads the machine, and only the last changes anything on it.
"""
