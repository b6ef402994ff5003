"""The files that a trial reads, found without opening them."""

import glob
import importlib.util
import os
import sys
from pathlib import Path

from ortsweep.config.data import DIGITS, PARTS, checksum_key
from ortsweep.config.pretrained import pretrained_of
from ortsweep.config.trial import Trial
from ortsweep.config.values import is_remote, show
from ortsweep.errors import UserError


def shard_files(folder: Path) -> list[Path]:
    return sorted(path for path in folder.glob("*.pb") if not path.name.startswith(".") and path.is_file())


def data_sources(trial: Trial) -> dict[str, tuple[str, str | None]]:
    """For each part that is given as files: the path, glob or URL, and its checksum."""
    data = trial.settings.data
    if data is None or data.train == DIGITS:
        return {}
    return {part: (source, getattr(data, checksum_key(part))) for part in PARTS if (source := getattr(data, part))}


def data_files(trial: Trial) -> dict[str, list[Path]]:
    """The local files of each source. A URL stands for the place that it is downloaded to."""
    files = {}
    for part, (source, checksum) in data_sources(trial).items():
        key = f"data.{part}"
        if is_remote(source):
            if checksum is None:
                raise UserError(
                    f"{show(key, source)} needs a checksum. Set `data.{checksum_key(part)}` to what sha256sum prints."
                )
            files[part] = [trial.output_dir / "downloads" / checksum]
            continue
        matches = [source] if Path(source).exists() else sorted(glob.glob(source, recursive=True))  # noqa: PTH207
        files[part] = [path for path in map(Path, matches) if path.is_file()]
        if not files[part]:
            raise UserError(_not_found(key, source, "matches no file"))
    return files


def make_working_directory_importable() -> None:
    if (directory := os.fspath(Path.cwd())) not in sys.path:
        sys.path.insert(0, directory)


def factory_file(factory: str) -> Path:
    """The factory's source file. Nothing is imported, since that would bring torch into the Snakefile."""
    module = factory.rpartition(":")[0]
    if module.endswith(".py"):
        candidates = [Path(module)]
    else:
        make_working_directory_importable()
        top, *rest = module.split(".")
        spec = importlib.util.find_spec(top) if top else None
        candidates = [Path(spec.origin)] if spec and spec.origin and not rest else []
        for package in (spec and rest and spec.submodule_search_locations) or []:
            candidates += [Path(package, *rest).with_suffix(".py"), Path(package, *rest, "__init__.py")]
    for candidate in candidates:
        if candidate.is_file():
            return candidate
    raise UserError(_not_found("model.factory", factory, "names no installed or local module"))


def check_sources(trial: Trial) -> None:
    settings = trial.settings
    if settings.model.factory:
        factory_file(settings.model.factory)
    elif settings.model_path and not trial.model_file.is_file():
        raise UserError(_not_found("model_path", settings.model_path, "is not a file"))
    for pretrained in pretrained_of(trial):
        pretrained.inputs()
    data_files(trial)
    for key in (f"{part}_data_dir" for part in PARTS):
        if (folder := getattr(settings, key)) and not shard_files(Path(folder)):
            raise UserError(_not_found(key, folder, "is not a folder of .pb files"))
    # Once a trial has state of its own, its starting point may be gone.
    start = settings.checkpoint_to_load_path
    if start and not Path(start, "index.json").is_file() and not trial.state_folder.exists():
        raise UserError(_not_found("checkpoint_to_load_path", start, "is not a checkpoint_<update> folder"))


def _not_found(key: str, value: str | None, problem: str) -> str:
    return f"{show(key, value)} {problem}. Correct it; relative paths start at {Path.cwd()}."
