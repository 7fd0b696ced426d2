"""The open standard for Mixture-of-Experts operators, and the kit that proves a kernel right."""

import os
from importlib import import_module
from typing import TYPE_CHECKING, Any, NoReturn

from moespec.errors import ConstraintError, MoespecError

if TYPE_CHECKING:
    from moespec import conformance, distributed, generation
    from moespec.converter import convert
    from moespec.exporter import export
    from moespec.quantizer import quantize_experts
    from moespec.runtime import library_path, run, session
    from moespec.spec.constraints import validate
    from moespec.spec.inference import infer
    from moespec.spec.onnx.evaluator import reference_ops
    from moespec.spec.onnx.functions import attach_functions, lower
    from moespec.spec.onnx.model import make_model
    from moespec.spec.onnx.schemas import register
    from moespec.spec.reference import reference
    from moespec.spec.registry import OPSET_VERSION

    __version__: str

__all__ = [
    "OPSET_VERSION",
    "ConstraintError",
    "MoespecError",
    "attach_functions",
    "conformance",
    "convert",
    "distributed",
    "export",
    "generation",
    "infer",
    "library_path",
    "lower",
    "make_model",
    "quantize_experts",
    "reference",
    "reference_ops",
    "register",
    "run",
    "session",
    "validate",
]

# onnxruntime's own builds report each session to Microsoft, unless this is set before they start.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

# Names load on first use, so that `moespec --help` waits for neither NumPy nor onnx.
_HOMES = {
    "OPSET_VERSION": ".spec.registry",
    "attach_functions": ".spec.onnx.functions",
    "convert": ".converter",
    "export": ".exporter",
    "infer": ".spec.inference",
    "library_path": ".runtime",
    "lower": ".spec.onnx.functions",
    "make_model": ".spec.onnx.model",
    "quantize_experts": ".quantizer",
    "reference": ".spec.reference",
    "reference_ops": ".spec.onnx.evaluator",
    "register": ".spec.onnx.schemas",
    "run": ".runtime",
    "session": ".runtime",
    "validate": ".spec.constraints",
}


def _load(name: str) -> Any:
    if name == "__version__":
        return import_module("importlib.metadata").version(__name__)
    if name in ("conformance", "distributed", "generation"):
        return import_module(f".{name}", __name__)
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    try:
        value = globals()[name] = getattr(import_module(_HOMES[name], __name__), name)
    except MoespecError as error:
        return _unavailable(str(error))
    return value


def _unavailable(reason: str) -> Any:
    """Stands for a function whose extra is missing, so that `help(moespec)` and `import *` still work."""

    def refuse(*args: Any, **kwargs: Any) -> NoReturn:
        raise MoespecError(reason)

    refuse.__doc__ = reason
    return refuse


def __dir__() -> list[str]:
    return [*__all__, "__version__"]


# A type checker that saw this would accept any misspelt name.
if not TYPE_CHECKING:
    __getattr__ = _load
