"""`ortsweep export`: gives any trial's model the forms that the winner's has in `best/`."""

import contextlib
from pathlib import Path

from ortsweep.cli.finished import stored_trial
from ortsweep.errors import Damaged, UserError
from ortsweep.files import check_writable, mirror
from ortsweep.logs import terminal
from ortsweep.report.delivery import deliver
from ortsweep.store import hashes, products, records
from ortsweep.store.compiled import read_program
from ortsweep.store.paths import CONFIG, DESCRIPTION, TOKENIZER
from ortsweep.sweep.trial import Trial


def export(folder: Path, output: Path | None, dtype: str | None, needs_onnx: bool = False) -> None:
    """Writes the model of the trial in `folder` beside its weights, or else into the new folder `output`."""
    trial, start = stored_trial(folder)
    if dtype and not trial.settings.model.huggingface:
        raise UserError(f"--dtype is for Hugging Face models, and {trial.name} has none. Leave it out.")
    if output and output.exists() and not (output.is_dir() and not any(output.iterdir())):
        raise UserError(f"--output {output} is not empty. Name a new folder.")
    output, dtype = output and output.resolve(), dtype or trial.settings.export_dtype
    with contextlib.chdir(start):
        weights = _usable_weights(trial)
        # A trial gets its own copy of the data's description only at its end.
        described = trial.folder if weights == trial.paths.weights else trial.inputs.data.converted
        tokenizer = described and described / TOKENIZER
        check_writable(output or weights.parent, "The export")
        made = deliver(trial, weights, tokenizer, dtype, output or weights.parent, needs_onnx)
        if output:  # so that `ortsweep predict` takes the folder
            trial.write(output / CONFIG)
            for name in (DESCRIPTION, TOKENIZER):
                mirror(described and described / name, output / name)
        for path in made:
            terminal.info("Wrote %s", path.resolve())


def _usable_weights(trial: Trial) -> Path:
    """Returns the file with the trial's last weights, once all that its model is made from has proved whole."""
    paths, stop = trial.paths, None
    if products.has_finished(paths):
        weights, outcome, origin = paths.weights, paths.folder / records.TRAINING, paths.folder / records.PROVENANCE
    elif stop := max(products.stops_reached(paths), default=None):
        weights, outcome, origin = paths.stopped_weights, paths.stop_record(stop), paths.stop_record(stop)
    else:
        raise UserError(f"{paths.folder} has no trained weights yet. Run the sweep, or name another trial.")
    _refuse_damage(trial, stop, [weights, outcome, origin])
    if not hashes.agree(read_program(trial.inputs.artifacts).get("hashes", {}), records.read(origin)):
        raise UserError(f"The data or the model changed after {trial.name} was trained. Run the sweep again.")
    if (found := records.read(outcome))["status"] != "completed":
        raise UserError(f"{trial.name} {found['status']}: {found['reason']}. Name another trial.")
    if stop:
        terminal.info("The trial has not finished. These are its weights after update %d.", found["exported_update"])
    return weights


def _refuse_damage(trial: Trial, stop: float | None, own_files: list[Path]) -> None:
    """Results of the first release have no receipts, so the files are looked for too."""
    files, made = list(own_files), [products.training(trial, stop)]
    if trial.settings.lora:
        made.append(products.artifacts(trial))
    if trial.settings.model.huggingface:
        files.append(trial.inputs.blueprint)
        made.append(products.exported_model(trial))
    faults = [*(f"{path} is missing" for path in files if not path.exists()), *(each.damage() for each in made)]
    # The base weights stay in the pretrained files.
    if trial.settings.lora and trial.settings.model.huggingface and (receipt := products.artifacts(trial).receipt()):
        now = products.of_module(trial)
        faults += [f"The {what} changed" for what, digest in now.items() if receipt.sources.get(what, digest) != digest]
    if fault := next(filter(None, faults), None):
        raise Damaged(f"{fault}. Run the sweep again, which repairs it.")
