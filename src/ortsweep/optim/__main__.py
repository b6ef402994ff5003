"""Builds and loads the native kernels ahead of use, and prints where they are. Fails if they cannot be built."""

import argparse
import sys

from ortsweep.extensions import build
from ortsweep.optim import native

parser = argparse.ArgumentParser(prog="python -m ortsweep.optim", description=__doc__)
parser.add_argument("device", choices=["cpu", "cuda"])
device_type = parser.parse_args().device
try:
    library = native.library_for(device_type)
    build.load(library)
except build.BuildError as error:
    sys.exit(f"No native kernels, because {error}")
print(library.path)
