import threading

import numpy as np
import pytest

from ortsweep.data.loader import updates
from ortsweep.data.loader.ahead import UpdatesAhead
from ortsweep.data.loader.order import SampleOrder
from ortsweep.data.loader.randomness import dropout_keys
from ortsweep.data.loader.regrouping import MicroBatch
from ortsweep.data.shards.reader import Shards
from ortsweep.ir.inputs import Input
from ortsweep.objectives import objective_named
from support.project import tokens, write_shards


@pytest.mark.parametrize("bytes_at_once", [1, 200, 1200, 1 << 20])
@pytest.mark.parametrize("positions", [[[0, 1, 2, 3]], [[1], [2], [3]], [[3, 3, 3, 3]]])
def test_reading_ahead_changes_nothing(tmp_path, monkeypatch, bytes_at_once, positions):
    monkeypatch.setattr(updates, "_BYTES_AT_ONCE", bytes_at_once)
    data, order = write_shards(tmp_path / "train", **tokens(30)), SampleOrder(30, 4, 5, shuffle=True)
    inputs = [Input(name, name, "int64", [6]) for name in data]
    planned = [MicroBatch(np.array(each)) for each in positions]
    reader = updates.Updates(
        Shards(tmp_path / "train"), inputs, objective_named("cross_entropy").divisor, order, 5, planned
    )
    for number in [*range(7, 20), 2]:
        update, samples = reader[number], order.indices(number)
        assert update.counted_labels == (data["labels"][samples] != -100).sum()
        assert (update.dropout_keys == dropout_keys(5, number, np.arange(4))).all()
        for piece, places in enumerate(positions):
            for name, values in data.items():
                np.testing.assert_array_equal(
                    reader.micro_batch(update, piece)[name], values[samples[places]], strict=True
                )


@pytest.mark.parametrize("positions", [[[0, 1, 2, 3]], [[2], [3]]])
@pytest.mark.parametrize("threads", [1, 3])
def test_other_threads_transform_each_micro_batch_once_and_ahead(tmp_path, positions, threads):
    data, order, calls = write_shards(tmp_path / "train", **tokens(30)), SampleOrder(30, 4, 5, shuffle=True), []

    def from_the_neighbour(read, update, places):
        assert threading.current_thread() is not threading.main_thread()
        calls.append((update, places.tolist()))
        return read(places) | {"input_ids": read((places + 1) % 4)["input_ids"] + update}

    inputs, planned = [Input(name, name, "int64", [6]) for name in data], [MicroBatch(np.array(x)) for x in positions]
    of_any = Shards(tmp_path / "train"), inputs, objective_named("cross_entropy").divisor, order, 5, planned
    reader = UpdatesAhead(updates.Updates(*of_any, transform=from_the_neighbour), 12, threads)
    for number in range(7, 12):
        update, samples = reader[number], order.indices(number)
        assert update.counted_labels == (data["labels"][samples] != -100).sum()
        for piece, places in enumerate(positions):
            expected = data["input_ids"][np.roll(samples, -1)[places]] + number
            np.testing.assert_array_equal(reader.micro_batch(update, piece)["input_ids"], expected, strict=True)
    reader._pool.shutdown()
    every = [(number, places) for number in range(7, 13) for places in positions]
    assert sorted(calls) == every[: 5 * len(positions) + threads]
