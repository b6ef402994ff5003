"""Writes a checkpoint, with every rank's part in it."""

import logging
from collections import ChainMap
from collections.abc import Mapping
from typing import Any

from ortsweep.checkpoint.format import Checkpoint
from ortsweep.checkpoint.fragments import Fragment
from ortsweep.parallel.backends.base import Backend
from ortsweep.parallel.exchange import all_gather_json
from ortsweep.store import records
from ortsweep.store.paths import TrialPaths

logger = logging.getLogger(__name__)


def save_checkpoint(
    world: Backend, checkpoint: Checkpoint, paths: TrialPaths, own: Mapping[str, Fragment], state: Mapping[str, Any]
) -> None:
    """Saves each rank's `own` fragments, and rank 0's `state` and logs. All ranks call this.

    A crash at any moment leaves the checkpoint whole or absent. Only rank 0 waits until it is whole.
    """
    if world.rank == 0:
        if checkpoint.folder.exists():
            logger.warning("%s was in the way, and is now %s.", checkpoint.folder, checkpoint.set_aside())
        checkpoint.begin()
    world.barrier()
    written = checkpoint.write_part(world.rank, {key: (each.extent, each.array()) for key, each in own.items()})
    checksums = dict(ChainMap(*all_gather_json(world, written)))
    if world.rank == 0:
        checkpoint.finish(paths.name, checksums, state, [paths.folder / name for name in records.LOGS])
