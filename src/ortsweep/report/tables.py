"""The CSV files that training appends to, as data frames."""

import io
from pathlib import Path

import pandas as pd

from ortsweep.store import records


def read_table(path: Path) -> pd.DataFrame:
    """A row for each whole line, indexed by update. It is empty if the file is absent, or its header unfinished."""
    content = path.read_bytes() if path.exists() else b""
    whole_lines = content[: content.rfind(b"\n") + 1]  # a running trial may be writing the last
    return pd.read_csv(io.BytesIO(whole_lines or b"update"), index_col="update")


def read_losses(folder: Path) -> pd.Series:
    """The training loss at each update of the trial in `folder`."""
    return read_table(folder / records.METRICS).reindex(columns=["loss"])["loss"].astype(float)
