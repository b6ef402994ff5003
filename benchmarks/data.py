"""How conversion grows with a table's size, and how fast shuffled batches are read.

    python benchmarks/data.py convert [--format csv] [--megabytes 200 2000] [--files 1] [--threads 1]
    python benchmarks/data.py read

The files go to a temporary folder, which needs twice the largest size. TMPDIR moves it.
"""

import argparse
import multiprocessing
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet

from ortsweep.data.loader.feed import LABELS
from ortsweep.data.loader.order import SampleOrder
from ortsweep.data.loader.regrouping import MicroBatch
from ortsweep.data.loader.updates import Updates
from ortsweep.data.shards.pb import ShardWriter
from ortsweep.data.shards.reader import Shards
from ortsweep.ir.inputs import Input
from ortsweep.jobs.convert import convert
from ortsweep.objectives import objective_named
from ortsweep.sweep.trial import Trial

ROWS_AT_ONCE = 50_000


def rows(random: np.random.Generator, columns: int) -> pa.Table:
    """Columns of numbers, one of 8 categories, and a label of 10 named classes."""
    numbers = {f"x{number}": random.normal(number, 10, ROWS_AT_ONCE).round(5) for number in range(columns)}
    names = {
        name: np.array([f"{name} {letter}" for letter in letters])[random.integers(len(letters), size=ROWS_AT_ONCE)]
        for name, letters in [("region", "ABCDEFGH"), ("label", "ABCDEFGHIJ")]
    }
    return pa.table(numbers | names)


def write_table(path: Path, size: float, columns: int, random: np.random.Generator) -> None:
    writers = {".csv": pyarrow.csv.CSVWriter, ".parquet": pyarrow.parquet.ParquetWriter}
    with writers[path.suffix](path, rows(random, columns).schema) as writer:
        while path.stat().st_size < size:
            writer.write_table(rows(random, columns))


def timed_conversion(data: dict[str, object], output: Path, threads: int) -> tuple[float, float, float, int]:
    """Seconds, processor seconds, peak megabytes and training samples."""
    config = {"data": data, "output_dir": str(output), "model_path": "unused.onnx", "batch_size": 1, "num_updates": 1}
    trial, start, used = Trial.from_config(config), time.perf_counter(), time.process_time()
    convert(trial, threads)
    seconds, used = time.perf_counter() - start, time.process_time() - used
    peak = int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]) * 1024 / 1e6
    return seconds, used, peak, len(Shards(trial.inputs.data.train))


def convert_tables(options: argparse.Namespace) -> None:
    print("| Table | Training rows | Seconds | Processor seconds | Peak memory |\n|---|---|---|---|---|")
    random = np.random.default_rng(0)
    for megabytes in options.megabytes:
        with tempfile.TemporaryDirectory() as scratch:
            paths = [Path(scratch, f"{number}.{options.format}") for number in range(options.files)]
            for path in paths:
                write_table(path, megabytes * 1e6 / options.files, options.columns, random)
            size = sum(path.stat().st_size for path in paths) / 1e6
            data = {"train": f"{scratch}/*.{options.format}", "standardize": options.standardize}
            # A process for each size, so that each has its own peak.
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
                seconds, used, peak, samples = pool.submit(
                    timed_conversion, data, Path(scratch), options.threads
                ).result()
        print(f"| {size:,.0f} MB | {samples:,} | {seconds:.1f} | {used:.1f} | {peak:.0f} MB |", flush=True)


def read_batches(options: argparse.Namespace) -> None:
    print("| Sample | Batch | Shards | First epoch, MB/s | Second | Second, per processor second |")
    print("|---|---|---|---|---|---|")
    random = np.random.default_rng(0)
    for shape in [(1, 28, 28), (3, 32, 32), (3, 224, 224)]:
        images = random.random((options.batch, *shape), np.float32)
        updates = int(options.megabytes * 1e6 / images.nbytes)
        with tempfile.TemporaryDirectory() as scratch:
            writer = ShardWriter(folder := Path(scratch, "train"))
            for _ in range(updates):
                writer.write({"images": images, LABELS: random.integers(10, size=options.batch)})
            inputs = [Input("x", "images", "float32", shape), Input(LABELS, LABELS, "int64", (), choices=10)]
            divisor = objective_named("cross_entropy").divisor
            order = SampleOrder(writer.samples, options.batch, 0, shuffle=True)
            reader = Updates(Shards(folder), inputs, divisor, order, 0, [MicroBatch(np.arange(options.batch))])
            speeds = []
            for epoch in range(2):
                start, used = time.perf_counter(), time.process_time()
                for update in range(epoch * updates, (epoch + 1) * updates):
                    reader.micro_batch(reader[update + 1], 0)
                speeds.append(f"{updates * images.nbytes / 1e6 / (time.perf_counter() - start):,.0f}")
            speeds.append(f"{updates * images.nbytes / 1e6 / (time.process_time() - used):,.0f}")
            shards = len(list(folder.iterdir()))
        print(f"| float32 {list(shape)} | {options.batch} | {shards} | {' | '.join(speeds)} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    commands = parser.add_subparsers(required=True)
    converting, reading = commands.add_parser("convert"), commands.add_parser("read")
    converting.add_argument("--format", choices=["csv", "parquet"], default="csv")
    converting.add_argument("--megabytes", type=int, nargs="+", default=[200, 2000])
    converting.add_argument("--columns", type=int, default=20, help="of numbers")
    converting.add_argument("--files", type=int, default=1)
    converting.add_argument("--threads", type=int, default=1)
    converting.add_argument("--standardize", action="store_true")
    converting.set_defaults(run=convert_tables)
    reading.add_argument("--megabytes", type=int, default=2000)
    reading.add_argument("--batch", type=int, default=64)
    reading.set_defaults(run=read_batches)
    options = parser.parse_args()
    options.run(options)


if __name__ == "__main__":
    main()
