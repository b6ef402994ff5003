"""LAMB, Adam and SGD as native multi-tensor kernels. This package needs only torch."""
