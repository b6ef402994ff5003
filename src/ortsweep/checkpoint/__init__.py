"""Checkpoints: their format, saving and resuming, and which are kept."""
