"""A dry run over a finished project whose data is large and unchanged: its time, and how many bytes it reads."""

import argparse
import io
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import yaml
from PIL import Image

from ortsweep import SNAKEFILE

ROUNDS = 5
COUNTING = """
import atexit, psutil, snakemake.cli
atexit.register(lambda: print(psutil.Process().io_counters().read_chars))
snakemake.cli.main()
"""


def write_table(path: Path, megabytes: int) -> None:
    values = np.random.default_rng(0).random((1000, 100))
    rows = "".join(",".join([*(f"{x:.7f}" for x in row), "ab"[n % 2]]) + "\n" for n, row in enumerate(values))
    with path.open("w") as stream:
        stream.write(",".join([*(f"x{n}" for n in range(100)), "label"]) + "\n")
        stream.writelines([rows] * megabytes)


def write_images(folder: Path, count: int) -> None:
    pixels = np.random.default_rng(0).integers(0, 255, (16, 16, 3), np.uint8)
    Image.fromarray(pixels).save(image := io.BytesIO(), "PNG")
    for number in range(count):
        (path := folder / str(number % 10) / f"{number}.png").parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(image.getvalue())


def snakemake(project: Path, snakefile: str, *arguments: str) -> tuple[float, int]:
    """Returns the seconds that it took, and the bytes that it read."""
    command = [sys.executable, "-c", COUNTING, "-s", snakefile, "--configfile", "my.yaml", "-c2", *arguments]
    start = time.perf_counter()
    done = subprocess.run(command, cwd=project, capture_output=True, text=True, check=True)
    assert not arguments or "Nothing to be done" in done.stdout + done.stderr
    return time.perf_counter() - start, int(done.stdout.split()[-1])


def measure(source: Path, snakefiles: list[str]) -> None:
    config = {"model": {"factory": "ortsweep.models.mlp:mlp"}, "batch_size": 512, "num_updates": 1}
    config["data"] = {"train": str(source), "test_fraction": 0.01}
    projects = {source.with_name(f"{source.stem}-{number}"): each for number, each in enumerate(snakefiles)}
    for project, snakefile in projects.items():
        project.mkdir()
        (project / "my.yaml").write_text(yaml.safe_dump(config))
        snakemake(project, snakefile)
    rounds = [[snakemake(*each, "--dry-run") for each in projects.items()] for _ in range(ROUNDS)]
    for snakefile, runs in zip(snakefiles, zip(*rounds, strict=True), strict=True):
        seconds, read = zip(*runs, strict=True)
        print(f"{source.name}: {statistics.median(seconds):.2f} s, at most {max(read) / 1e6:.1f} MB read ({snakefile})")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("others", nargs="*", help="Snakefiles of other checkouts, to take turns with")
    snakefiles = [SNAKEFILE, *parser.parse_args().others]
    with tempfile.TemporaryDirectory() as scratch:
        write_table(Path(scratch, "small.csv"), 1)
        write_table(Path(scratch, "large.csv"), 2000)
        write_images(Path(scratch, "images"), 100_000)
        for name in ("small.csv", "large.csv", "images"):
            measure(Path(scratch, name), snakefiles)


if __name__ == "__main__":
    main()
