"""A class here that names its `op` is that operator's kernel."""
