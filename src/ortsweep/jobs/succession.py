"""Lets trials stand when their model's export is replaced by one of the same model."""

import filecmp
import logging
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path

from google.protobuf.message import DecodeError

from ortsweep.data.shards.reader import Shards
from ortsweep.errors import UserError
from ortsweep.files import atomically, data_of, link, remove
from ortsweep.ir.hollow import refer_to, reference_of
from ortsweep.ir.model_file import editing
from ortsweep.ir.wire import parse_without_weights
from ortsweep.store import products
from ortsweep.store.pretrained import Pretrained, pretrained_model
from ortsweep.store.receipts import Product
from ortsweep.sweep.trial import Trial

logger = logging.getLogger(__name__)


@contextmanager
def replacing_export(trial: Trial) -> Iterator[None]:
    """Wraps the writing of `trial.inputs.model`. The file before it is kept aside until the two have been compared."""
    product, model = products.exported_model(trial), trial.inputs.model
    earlier = model.parent.with_name(f".{model.parent.name}.earlier") / model.name  # as deep, for its references
    if model.exists() and not earlier.parent.exists() and not product.damage():  # a killed job may have left one
        with atomically(earlier.parent) as partial:
            for file in _files_of(model):
                link(file, partial / file.name)
    of_module = replace(product, sources=lambda: products.of_module(trial), outputs=list)
    is_unedited = not (product.receipt() and of_module.fault())
    if not is_unedited and (source := pretrained_model(trial.settings)) and _was_hashed_by_bytes(product, source):
        is_unedited = not replace(of_module, sources=lambda: products.of_pretrained_as_released(source)).fault()
    yield
    if earlier.exists() and not _has_same_bytes(earlier, model):
        with suppress(UserError, DecodeError):  # the earlier file is damaged
            _succeed(trial, earlier, is_unedited)
    remove(earlier.parent)


def _was_hashed_by_bytes(export: Product, source: Pretrained) -> bool:
    receipt = export.receipt()
    return bool(receipt and f"{source.kind} {source.name}" in receipt.sources)


def _files_of(model: Path) -> list[Path]:
    return [*filter(Path.exists, (data_of(model), model))]


def _has_same_bytes(one: Path, other: Path) -> bool:
    first, second = _files_of(one), _files_of(other)
    pairs = zip(first, second, strict=False)
    return len(first) == len(second) and all(a.samefile(b) or filecmp.cmp(a, b, shallow=False) for a, b in pairs)


def _take_references(earlier: Path, model: Path) -> bool:
    """The pretrained files may have moved. Returns False unless the new file has each of the references."""
    present = {each.name: reference_of(each) for each in parse_without_weights(model)[0].graph.initializer}
    with editing(earlier) as edited:
        referring = list(filter(reference_of, edited.graph.initializer))
        for tensor in referring:
            if stored := present.get(tensor.name):
                refer_to(tensor, stored)
    return all(present.get(each.name) for each in referring)


def _succeed(trial: Trial, earlier: Path, is_unedited: bool) -> None:
    from ortsweep.capture.equivalence import difference, has_same_weights
    from ortsweep.compiler.frontend.load import load_model
    from ortsweep.compiler.identity import identify

    model = trial.inputs.model
    refers_alike = _take_references(earlier, model)
    before, after = load_model(earlier, is_ours=True), load_model(model, is_ours=True)
    old, new = (identify(model, *modes, True, trial.inputs.output_dir) for modes in (before, after))
    if old.own == new.own and refers_alike and before[0].metadata_props == after[0].metadata_props:
        # Code that loops over a set, as Gemma 3's does, gives its nodes in another order each time. Dropout's masks
        # follow that order, so the earlier file stays, and a resume is exact.
        remove(data_of(model))
        for file in _files_of(earlier):
            link(file, model.with_name(file.name))
    elif old.own == new.own:
        old.pass_on(new, model)
    elif is_unedited and has_same_weights(before, after):
        if found := difference(before, after, Shards(trial.inputs.data.train), trial.settings.input_name_map):
            logger.warning("This export and the one before it differ in %s, so the model's trials restart.", found)
        else:
            logger.info("This export computes what the one before it did, so the model's trials stand.")
            old.pass_on(new, model)
