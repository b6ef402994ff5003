"""Builds the gradient graph. Only this package imports onnxruntime-training."""
