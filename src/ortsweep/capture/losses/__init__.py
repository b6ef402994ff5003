"""A loss that the user wrote in PyTorch: what its labels are, whether it keeps the contract, and its graph."""
