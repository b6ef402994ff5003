"""The executor, the training loop, checkpoints and logging."""
