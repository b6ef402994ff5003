"""The bounds of the guard's batches. A job's memory is sized by them too, so this file imports nothing."""

MOST_SAMPLES = 260
LARGE_BYTES = 2**29  # of activations, or of weights


def is_large(weights: int) -> bool:
    """Whether a model of so many weights is judged on short texts, with one frozen weight in memory at a time."""
    return 4 * weights > LARGE_BYTES // 2


def held_out_batch_size(activation_bytes: int) -> int:
    """Returns the size at which a model is evaluated whose samples affect each other, from a sample's activations."""
    return 8 if activation_bytes <= 2 * LARGE_BYTES else 2
