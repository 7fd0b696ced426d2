"""The operators as ONNX sees them: nodes, schemas, evaluation, checking and function bodies."""
