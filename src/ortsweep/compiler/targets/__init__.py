"""Fits a gradient graph to what runs it: standard operators, our native CPU kernels, or torch."""
