"""Splits a model over ranks: its blocks for tensor parallelism, and its depth into pipeline stages."""
