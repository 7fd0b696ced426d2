"""Converting onnxruntime's `com.microsoft` MoE and QMoE nodes, in a model that is ONNX already, to ours."""

from .pipeline import convert
from .report import ConvertReport

__all__ = ["ConvertReport", "convert"]
