"""A training job that meets its neighbours at its third update, and can then do them harm."""

import os
import signal
import time
from pathlib import Path

from ortsweep.jobs.train import train
from ortsweep.training.recorder import Recorder

_harm, _record = {}, Recorder.record_update


def train_beside(trial, neighbours, harm):
    _harm[trial.folder] = neighbours, harm
    Recorder.record_update = _record_and_meet
    train(trial)


def _record_and_meet(recorder, update, *others):
    _record(recorder, update, *others)
    neighbours, harm = _harm[recorder._folder]
    if update != 3:
        return
    Path(f"{recorder._folder.name}.met").touch()
    deadline = time.monotonic() + 60
    while len([*Path().glob("*.met")]) < neighbours and time.monotonic() < deadline:
        time.sleep(0.01)
    if harm == "crash":
        os.kill(os.getpid(), signal.SIGKILL)
    if harm == "raise":
        raise RuntimeError("a fault of this trial")
    if harm == "crowded" and len(_harm) > 1:
        raise RuntimeError("CUDA out of memory")
    time.sleep(0.3)
