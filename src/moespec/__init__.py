"""The open standard for Mixture-of-Experts operators, and the kit that proves a kernel right."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from . import conformance
    from .exporter import export
    from .runtime import library_path, run, session
    from .spec.constraints import validate
    from .spec.errors import ConstraintError, MoespecError
    from .spec.inference import infer
    from .spec.onnx.evaluator import reference_ops
    from .spec.onnx.functions import attach_functions, lower
    from .spec.onnx.model import make_model
    from .spec.onnx.schemas import register
    from .spec.reference import reference

__all__ = [
    "ConstraintError",
    "MoespecError",
    "attach_functions",
    "conformance",
    "export",
    "infer",
    "library_path",
    "lower",
    "make_model",
    "reference",
    "reference_ops",
    "register",
    "run",
    "session",
    "validate",
]

# Names load on first use, so that `moespec --help` waits for neither NumPy nor onnx.
_HOMES = {
    "ConstraintError": ".spec.errors",
    "MoespecError": ".spec.errors",
    "attach_functions": ".spec.onnx.functions",
    "export": ".exporter",
    "infer": ".spec.inference",
    "library_path": ".runtime",
    "lower": ".spec.onnx.functions",
    "make_model": ".spec.onnx.model",
    "reference": ".spec.reference",
    "reference_ops": ".spec.onnx.evaluator",
    "register": ".spec.onnx.schemas",
    "run": ".runtime",
    "session": ".runtime",
    "validate": ".spec.constraints",
}


def __getattr__(name: str) -> Any:
    if name == "__version__":
        return import_module("importlib.metadata").version(__name__)
    if name == "conformance":
        return import_module(".conformance", __name__)
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    value = globals()[name] = getattr(import_module(_HOMES[name], __name__), name)
    return value


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
