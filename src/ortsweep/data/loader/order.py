"""Which samples an update reads: a function of the seed and the update alone, so a resume needs no saved position."""

import numpy as np

from ortsweep.data.loader.randomness import Stream, hashed, permuted

_POSITIONS_AT_ONCE = 16384  # spreads numpy's fixed costs over many small batches


def members_of(groups: np.ndarray, together: int) -> np.ndarray:
    """Returns the samples of these groups, each of which is `together` consecutive ones."""
    return (groups[:, np.newaxis] * together + np.arange(together)).ravel()


class SampleOrder:
    """Epoch after epoch as one endless sequence, of which each update takes the next global batch."""

    def __init__(self, samples: int, global_batch_size: int, seed: int, shuffle: bool, together: int = 1) -> None:
        """Groups of `together` consecutive samples are shuffled as a whole, and `global_batch_size` counts those."""
        self._groups, self._groups_in_batch = samples // together, global_batch_size
        self._seed, self._shuffle, self._together = seed, shuffle, together
        self._updates_at_once = max(1, _POSITIONS_AT_ONCE // global_batch_size)
        self._block = -1
        self._indices: np.ndarray = np.empty(0, np.int64)

    def indices(self, update: int) -> np.ndarray:
        """The samples of `update`, which counts from 1."""
        block, row = divmod(update - 1, self._updates_at_once)
        if block != self._block:
            length = self._updates_at_once * self._groups_in_batch
            epochs, places = np.divmod(np.arange(block * length, (block + 1) * length), self._groups)
            if self._shuffle:
                keys = hashed(Stream.ORDER, self._seed, np.arange(epochs[0], epochs[-1] + 1))
                places = permuted(places, self._groups, keys, epochs - epochs[0])
            self._block, self._indices = block, members_of(places, self._together).reshape(self._updates_at_once, -1)
        return self._indices[row]
