"""Turns a PyTorch or Hugging Face model into an ONNX file."""
