"""torch and transformers bring so many objects that the garbage collector would slow every test."""

import gc

gc.set_threshold(50_000)


def pytest_collection_finish():
    gc.freeze()
