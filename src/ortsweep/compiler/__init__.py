"""From an ONNX model to the graphs that train it. pipeline.py lists the passes."""
