"""The code of the functions under `metrics`, and what it reads. Nothing is imported, so the Snakefile can call this."""

import ast
import importlib.util
import json
import os
from pathlib import Path

from ortsweep.config.identity import digest_of
from ortsweep.config.metrics import ON_REQUEST
from ortsweep.config.values import show
from ortsweep.errors import UserError
from ortsweep.files import read_once
from ortsweep.importing import find_source_file, is_installed, split_name
from ortsweep.store import records
from ortsweep.store.paths import Inputs
from ortsweep.store.reads import WRITTEN, Reads, state_of

_PLACE = "the folder of its file"  # the same code imports other modules in another


def digest_of_metric(inputs: Inputs, name: str) -> str:
    """Hashes all that a metric's figures depend on, beside its arguments.

    What it reads is known only once it has run. So only that counts which has changed since it was first read, and
    finding out about one more file outdates nothing.
    """
    code, folder = digest_of_code(name, inputs.metrics[name]), _folder_of(inputs, name)
    first = read_once(_first_states, folder) if folder.is_dir() else {}
    now = {what: _place_of(inputs, name) if what == _PLACE else state_of(what, inputs.data.digests) for what in first}
    changed = {what: now[what] for what, then in first.items() if now[what] != then}
    return digest_of([code, changed]) if changed else code


def record_reads(inputs: Inputs, name: str, found: Reads) -> None:
    """Stores the state of each thing that the metric has read for the first time. Many jobs may do so at once."""
    folder = _folder_of(inputs, name)
    for what, state in (found | {_PLACE: _place_of(inputs, name)}).items():
        known = records.read_if_whole(file := folder / f"{digest_of(what)}.json")
        if not known or known["state"] != state == WRITTEN:
            folder.mkdir(parents=True, exist_ok=True)
            file.unlink(missing_ok=True)  # which changes the folder, for those who have read it
            file.write_text(json.dumps({"format_version": records.FORMAT_VERSION, "name": what, "state": state}))


def records_of_reads(inputs: Inputs) -> list[Path]:
    """Returns the files that `record_reads` has written for a trial's metrics."""
    return [file for name in inputs.metrics for file in _folder_of(inputs, name).glob("*.json")]


def _folder_of(inputs: Inputs, name: str) -> Path:
    return inputs.output_dir / "metric_reads" / digest_of_code(name, inputs.metrics[name])


def _first_states(folder: Path) -> Reads:
    found = filter(None, map(records.read_if_whole, folder.glob("*.json")))
    return {each["name"]: each["state"] for each in found if each["state"] != WRITTEN}


def _place_of(inputs: Inputs, name: str) -> str | None:
    file = find_source_file(inputs.metrics[name])
    if not file or is_installed(file.absolute()):
        return None
    return os.path.relpath(file.parent) if file.is_relative_to(Path.cwd()) else str(file.parent)


def digest_of_code(name: str, function: str) -> str:
    """Hashes a metric's file, less the other functions there that it does not use. Raises UserError without one."""
    if function in ON_REQUEST:
        return digest_of(function)
    if (file := find_source_file(function)) is None or file.suffix != ".py":
        setting = show(f"metrics.{name}", function)
        raise UserError(f"{setting} names no Python file. Correct it; relative paths start at {Path.cwd()}.")
    statements, (_, called) = read_once(_read_statements, file), split_name(function)
    used: set[str | None] = {None, called}
    while more := {word for defined, words, _ in statements if defined in used for word in words} - used:
        used |= more
    return digest_of([called, *(text for defined, _, text in statements if defined in used)])


def _read_statements(file: Path) -> list[tuple[str | None, set[str], str]]:
    """For each one at the top level: the plain function that it defines if any, the names in it, and its text."""
    try:
        text = importlib.util.decode_source(file.read_bytes())
        body = ast.parse(text).body
    except (SyntaxError, ValueError) as error:
        raise UserError(f"{file}, which `metrics` names, is not valid Python: {error}. Correct it.") from None
    found = []
    for statement in body:
        parts = [*getattr(statement, "decorator_list", ()), statement]
        defined = statement.name if isinstance(statement, ast.FunctionDef) and len(parts) == 1 else None
        names = {node.id for node in ast.walk(statement) if isinstance(node, ast.Name)}
        found.append((defined, names, "\n".join(ast.get_source_segment(text, part) or "" for part in parts)))
    return found
