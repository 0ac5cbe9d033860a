"""Turns an ONNX model into a C program."""
