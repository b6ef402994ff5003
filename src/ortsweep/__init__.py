"""Train an ONNX model across hyperparameters. The Snakemake workflow calls this library."""
