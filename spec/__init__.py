"""The specification as code: registry, constraints, inference, reference and ONNX support."""
