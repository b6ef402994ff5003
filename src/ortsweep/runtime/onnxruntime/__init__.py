"""The executor that runs a graph in ONNX Runtime."""
