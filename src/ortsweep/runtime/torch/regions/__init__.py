"""Cuts what lies between matrix products and attention into regions, each of which Inductor makes a few kernels of."""
