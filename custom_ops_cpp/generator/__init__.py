"""The build's code generator. It runs before anything is installed, so it uses the standard library alone."""
