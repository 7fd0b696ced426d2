"""torch and transformers bring so many objects that the garbage collector would slow every test."""

import gc


def pytest_collection_finish():
    gc.freeze()
