"""Exporting a transformers Mixture-of-Experts language model to ONNX. Needs the `export` extra."""

from importlib.util import find_spec

from moespec.errors import MoespecError

if _missing := [name for name in ("torch", "transformers", "onnxscript") if find_spec(name) is None]:
    raise MoespecError(f"exporting needs {', '.join(_missing)}: pip install '.[export]' in the checkout")

from .pipeline import ExportReport, export

__all__ = ["ExportReport", "export"]
