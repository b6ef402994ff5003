"""The executor that translates a graph into torch's operators. It never uses autograd."""
