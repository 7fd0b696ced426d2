"""One module a command, named as the command, with a function ``command``. main.py lists them.

Every module here is imported for ``--help``, so each imports heavy packages inside its function.
"""
