"""Our C++ kernels in onnxruntime: where the library is, sessions that load it, and running them."""

from .library import instruction_set, library_operators, library_path
from .sessions import run, session

__all__ = ["instruction_set", "library_operators", "library_path", "run", "session"]
