"""Using trained weights: metrics on held-out data, and predictions."""
