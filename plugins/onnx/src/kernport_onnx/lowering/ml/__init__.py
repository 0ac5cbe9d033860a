"""The domain `ai.onnx.ml`, of scikit-learn's models and their like.

The spec says little of them. Where it is silent, they do what converters expect of onnxruntime.
"""

from kernport_onnx.lowering.ml import features, linear, trees  # noqa: F401  They register.
