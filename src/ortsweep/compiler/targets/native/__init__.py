"""Fused CPU kernels, which ONNX Runtime loads as custom operators, and the rewrites that use them.

Each has a portable form in `targets.standard`, which runs where they cannot be built and on a GPU.
"""
