"""PyTorch and Hugging Face models to ONNX."""
