"""Keeps held-out files out of training if both name them, as `train: "*.csv"` beside `test: test.csv` does."""

import itertools
import logging

from ortsweep.config.data import PARTS
from ortsweep.data.readers.source import Files
from ortsweep.errors import list_some

logger = logging.getLogger(__name__)


def without_overlap(files: Files) -> Files:
    """A shared file stays in the later of two parts, unless the earlier has no other. Equal sources are meant so."""
    apart = dict(files)
    for pair in itertools.combinations((part for part in PARTS if part in files), 2):
        real = {part: {path: path.resolve() for path in apart[part]} for part in pair}
        if not (shared := set(real[pair[0]].values()) & set(real[pair[1]].values())):
            continue
        names = list_some((str(path) for path, target in real[pair[0]].items() if target in shared), 3)
        others = {part: [path for path, target in real[part].items() if target not in shared] for part in pair}
        if part := next((part for part in pair if others[part]), None):
            if len(labels := apart.get(f"{part}_labels", ())) == len(apart[part]):  # one file for each of the part's
                pairs = zip(apart[part], labels, strict=True)
                apart[f"{part}_labels"] = [own for path, own in pairs if real[part][path] not in shared]
            apart[part] = others[part]
            logger.warning("`data.%s` and `data.%s` both name %s, so `data.%s` leaves that out.", *pair, names, part)
        elif pair[0] == "train":
            logger.warning("%s is in `data.train` and in `data.%s`, whose figures will be too good.", names, pair[1])
    return apart
