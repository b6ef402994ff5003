"""ONNX in, ONNX out: from a model to the graphs that train and evaluate it."""
