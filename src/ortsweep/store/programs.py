"""Writes and opens `program.json`, and says what the guard's verdict lets a program skip."""

from dataclasses import asdict
from pathlib import Path

from ortsweep.files import read_record, write_record
from ortsweep.ir.adapters import Adapters
from ortsweep.ir.inputs import Input
from ortsweep.ir.lengths import Lengths
from ortsweep.ir.loss_function import LossForm
from ortsweep.ir.program import Program, Stage
from ortsweep.ir.slicing import Slicing
from ortsweep.store import migrate, records
from ortsweep.store.compiled import FORMAT_VERSION, PROGRAM


def save_program(program: Program, artifacts: Path) -> None:
    """Writes the program into that folder."""
    write_record(artifacts / PROGRAM, FORMAT_VERSION, asdict(program))


def load_program(artifacts: Path) -> Program:
    """Returns the program in that folder, which any release may have written."""
    record = migrate.current_program(read_record(artifacts / PROGRAM, FORMAT_VERSION))
    record["inputs"] = [Input(**each) for each in record["inputs"]]
    record["stages"] = [Stage(**each) for each in record["stages"]]
    record["splits"] = {name: Slicing(*each) for name, each in record["splits"].items()}
    record["adapters"] = Adapters(**record.get("adapters", {}))
    record["lengths"] = Lengths(**lengths) if (lengths := record.get("lengths")) else None
    record["loss_form"] = LossForm(**form) if (form := record.get("loss_form")) else None
    return Program(**record)


def lengths_to_run(program: Program, verdict: Path) -> Lengths | None:
    """Returns the lengths to which texts may be cut, if the guard's `verdict` says that this changes nothing."""
    return program.lengths if program.lengths and records.read_if_whole(verdict).get("ignores_padding") else None


def runs_unpadded(verdict: Path) -> bool:
    """Whether the guard's `verdict` says that the graphs for tokens give the padded result."""
    return bool(records.read_if_whole(verdict).get("runs_unpadded"))
