"""ONNX models on kernport."""
