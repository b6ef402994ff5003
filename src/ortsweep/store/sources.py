"""The files that a trial reads, found without opening them."""

import glob
import os
from collections.abc import Iterator
from pathlib import Path

from ortsweep.config.data import DIGITS, PARTS, SOURCES, checksum_key, template_file
from ortsweep.config.losses import is_function
from ortsweep.config.settings import Settings
from ortsweep.config.values import flatten, is_remote, show
from ortsweep.errors import UserError
from ortsweep.importing import find_source_file
from ortsweep.store.delivered import refuse_own_winner
from ortsweep.store.functions import digest_of_code
from ortsweep.store.paths import CHECKPOINT_INDEX, TrialPaths
from ortsweep.store.pretrained import pretrained_of

# Folders in which archivers, network drives and desktops keep thumbnails, snapshots and deleted files.
_CLUTTER = frozenset(
    {"__MACOSX", "@eaDir", "#recycle", "#snapshot", "@Recycle", "@Recently-Snapshot", "@__thumb"}
    | {"$RECYCLE.BIN", "System Volume Information", "lost+found"}
)


def shard_files(folder: Path) -> list[Path]:
    """Returns the `.pb` files in a folder, in the order in which they are read."""
    return sorted(path for path in folder.glob("*.pb") if not path.name.startswith(".") and path.is_file())


def data_sources(settings: Settings) -> dict[str, tuple[str, str | None]]:
    """Returns the path, glob or URL, and the checksum, of each key of `data` that names files."""
    data = settings.data
    if data is None or data.train == DIGITS:
        return {}
    sources = {key: (source, getattr(data, checksum_key(key))) for key in SOURCES if (source := getattr(data, key))}
    for part in PARTS if data.format == "idx" else ():
        if part in sources and not is_remote(source := sources[part][0]):
            # As MNIST names them: train-images-idx3-ubyte.gz and train-labels-idx1-ubyte.gz.
            name = Path(source).name.replace("images", "labels").replace("idx3", "idx1")
            if "images" in Path(source).name and any(_matches(beside := str(Path(source).with_name(name)))):
                sources.setdefault(f"{part}_labels", (beside, None))
    return sources


def data_files(settings: Settings) -> dict[str, list[Path]]:
    """The local files of each source. A URL stands for the place that it is downloaded to.

    Images are stood for by the folders that the source names.
    """
    files = {}
    for key, (source, checksum) in data_sources(settings).items():
        _check_source(settings, key, source, checksum)
        if is_remote(source):
            files[key] = [Path(settings.output_dir, "downloads", str(checksum))]
        elif has_images(settings):
            files[key] = sorted({path if path.is_dir() else path.parent for path in _matches(source)})
        else:
            files[key] = files_of(source)
    return files


def files_of(source: str) -> list[Path]:
    """The files that a path or glob names, in sorted order. Excel's lock file of an open workbook is left out."""
    return sorted((path for path in _matches(source) if path.is_file() and not path.match("~$*.xls?")), key=str)


def files_within(source: str) -> Iterator[tuple[Path, Path]]:
    """The visible files that a path or glob names or that lie below it, each after the folder that was named."""
    for match in sorted(_matches(source), key=str):
        if match.is_dir():
            yield from ((match, folder / name) for folder, names in _walk(match) for name in names)
        else:
            yield match.parent.parent, match


def _matches(source: str) -> Iterator[Path]:
    found = map(Path, [source] if Path(source).exists() else glob.iglob(source, recursive=True))  # noqa: PTH207
    unwanted = _CLUTTER.difference(Path(source).parts)
    return (path for path in found if unwanted.isdisjoint(path.parts))


def _walk(root: Path) -> Iterator[tuple[Path, list[str]]]:
    seen = set()
    for folder, folders, names in os.walk(root, followlinks=True):
        seen.add(Path(folder).resolve())
        visible = (name for name in sorted(folders) if not name.startswith(".") and name not in _CLUTTER)
        folders[:] = [name for name in visible if Path(folder, name).resolve() not in seen]  # links may form a loop
        yield Path(folder), sorted(name for name in names if not name.startswith("."))


def has_images(settings: Settings) -> bool:
    """Whether the data's sources are folders of image files."""
    return settings.data is not None and settings.data.format == "images"


_last_match: dict[str, Path] = {}  # spares a sweep's other trials the search


def _check_source(settings: Settings, key: str, source: str, checksum: str | None) -> None:
    if is_remote(source):
        if checksum is None:
            raise UserError(
                f"{show(f'data.{key}', source)} needs a checksum. "
                f"Set `data.{checksum_key(key)}` to what sha256sum prints."
            )
        return
    will_do = Path.exists if has_images(settings) else Path.is_file
    if source in _last_match and will_do(_last_match[source]):
        return
    if (found := next(filter(will_do, _matches(source)), None)) is None:
        raise UserError(_not_found(f"data.{key}", source, "matches no file"))
    _last_match[source] = found


def source_file(key: str, function: str) -> Path:
    """The file of the function that a key names. Nothing is imported, which would bring torch into the Snakefile."""
    if file := find_source_file(function):
        return file
    raise UserError(_not_found(key, function, "names no installed or local module"))


def factory_file(factory: str) -> Path:
    """The factory's source file."""
    return source_file("model.factory", factory)


def loss_files(settings: Settings) -> list[Path]:
    """The source file of the loss, if that is the user's function."""
    return [source_file("loss", settings.loss)] if is_function(settings.loss) else []


def check_sources(settings: Settings, paths: TrialPaths) -> None:
    """Raises UserError if a file that the settings name is missing, or will be replaced by the run's winner."""
    for key, path in _named_paths(settings):
        refuse_own_winner(Path(settings.output_dir), show(key, str(path)), [path])
    if settings.model.factory:
        factory_file(settings.model.factory)
    elif settings.model_path and not Path(settings.model_path).is_file():
        raise UserError(_not_found("model_path", settings.model_path, "is not a file"))
    loss_files(settings)
    for name, function in settings.metrics.items():
        digest_of_code(name, function)
    for pretrained in pretrained_of(settings):
        refuse_own_winner(pretrained.output_dir, str(pretrained), pretrained.inputs())  # which may be links
    for key, (source, checksum) in data_sources(settings).items():
        _check_source(settings, key, source, checksum)
    if (template := template_file(settings.data)) and not template.is_file():
        raise UserError(_not_found("data.chat_template", str(template), "is neither a file nor a Jinja template"))
    for key in (f"{part}_data_dir" for part in PARTS):
        if (folder := getattr(settings, key)) and not shard_files(Path(folder)):
            raise UserError(_not_found(key, folder, "is not a folder of .pb files"))
    # Once a trial has state of its own, its starting point may be gone.
    start = settings.checkpoint_to_load_path
    if start and not Path(start, CHECKPOINT_INDEX).is_file() and not paths.checkpoints.exists():
        raise UserError(_not_found("checkpoint_to_load_path", start, "is not a checkpoint_<update> folder"))


def _named_paths(settings: Settings) -> Iterator[tuple[str, Path]]:
    named = {"model_path": settings.model_path, "model.huggingface": settings.model.huggingface}
    named |= {"data.chat_template": str(template_file(settings.data) or "")}
    named |= flatten(settings.model.args, "model.args.")
    return ((key, Path(x)) for key, x in named.items() if isinstance(x, str) and os.path.exists(x))  # noqa: PTH110


def _not_found(key: str, value: str | None, problem: str) -> str:
    return f"{show(key, value)} {problem}. Correct it; relative paths start at {Path.cwd()}."
