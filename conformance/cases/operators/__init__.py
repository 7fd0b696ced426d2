"""One module an operator or family. Each maps operator names to generators in ``GENERATORS``."""
