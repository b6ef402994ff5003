"""The bounds of the guard's batches. A job's memory is sized by them too, so this file imports nothing."""

MOST_SAMPLES = 260
LARGE_BYTES = 2**29  # of activations, or of weights
