"""The way to the optional `transformers` package, and the one place that contacts the Hugging Face Hub."""

import filecmp
import glob
import importlib.util
import io
import logging
import re
import shutil
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from types import ModuleType
from typing import Any

from ortsweep import files, stages
from ortsweep.errors import UserError, first_line
from ortsweep.store.hub_copies import COMMIT, HubCopy
from ortsweep.store.pretrained import CONFIG, FILES, Pretrained, files_matching, names_of_weights, weight_files
from ortsweep.store.sharing import SHARED_FROM_BYTES

logger = logging.getLogger(__name__)

_MOST_WIDENED_BYTES = 4 << 30


def import_transformers(source: Pretrained | str) -> ModuleType:
    """Returns the `transformers` module, silenced. Raises UserError if it is not installed."""
    _hide_broken_torchvision()
    transformers = _import("transformers", source)
    # What matters in its notices is checked and reported in the config's terms.
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    return transformers


def _hide_broken_torchvision() -> None:
    """transformers imports it with every model if it is installed, and one that was built for another torch fails."""
    try:
        importlib.import_module("torchvision")
    except Exception as error:
        if importlib.util.find_spec("torchvision"):
            logger.info("torchvision does not import (%s), so transformers does without it.", first_line(error))
            sys.modules["torchvision"] = None  # type: ignore[assignment]


def _import(package: str, source: Pretrained | str) -> ModuleType:
    try:
        return importlib.import_module(package)
    except ModuleNotFoundError as error:
        raise UserError(
            f"{source} needs the package {error.name}, which is not installed. "
            "Install it with `pip install '.[huggingface]'` in ortsweep's checkout."
        ) from None


def load_for_generating(folder: Path, auto_class: str = "AutoModelForCausalLM") -> Any:
    """Loads a trained model that was written for transformers: in float32, or a large one in its own type."""
    transformers = import_transformers(Pretrained("model", str(folder), folder))
    is_large = sum(each.stat().st_size for each in folder.glob("*.safetensors")) > _MOST_WIDENED_BYTES
    try:
        return getattr(transformers, auto_class).from_pretrained(
            folder.resolve(), local_files_only=True, trust_remote_code=False, dtype="auto" if is_large else "float32"
        )
    except Exception as error:
        raise UserError(f"{folder} does not load ({first_line(error)}). Copy or export it again.") from None


def fetch(source: Pretrained, earlier: HubCopy | None = None) -> None:
    """Downloads a model or tokenizer from the Hub into its folder among the results.

    A compute node may not see the Hub's cache, so large files are linked from it, and others copied. No code is among
    them. An earlier copy, by default the one in that folder, keeps its revision and its files, and gets those it lacks.
    """
    copy = HubCopy(source.folder)
    earlier = earlier or copy
    copy.set_aside()
    kept, revision = earlier.undamaged(), earlier.revision
    downloaded: dict[Path, Path] = {}
    is_complete = True
    if not (kept and earlier.is_complete):
        try:
            with stages.stage(f"Downloading {source.name}"):
                revision, downloaded = _download(source, revision, kept)
                pairs = ((path, copy.aside / name) for name, path in downloaded.items() if not kept)
                if any(damaged.exists() and damaged.samefile(path) for path, damaged in pairs):
                    revision, downloaded = _download(source, revision, kept, anew=True)
        except UserError as error:
            if not (kept and _is_usable(source, kept)):
                raise
            logger.warning("The earlier copy is used as it is, though it may lack a file. %s", error)
            is_complete = False
    own = _by_name(kept, files_matching(kept, ["**/[!.]*"])) if kept else {}
    with files.atomically(source.folder) as partial:
        partial.mkdir()
        for name, path in (downloaded | own).items():
            (partial / name).parent.mkdir(parents=True, exist_ok=True)
            is_linked = name in own or path.stat().st_size > SHARED_FROM_BYTES
            (files.link if is_linked else shutil.copyfile)(path.resolve(), partial / name)
        source.files_in(partial)
    logger.info("The %s of %s is at revision %s.", source.kind, source.name, revision)
    copy.record(revision, is_complete)


def _is_usable(source: Pretrained, folder: Path) -> bool:
    with suppress(UserError):
        return bool(source.files_in(folder))
    return False


def _by_name(folder: Path, paths: list[Path]) -> dict[Path, Path]:
    return {path.relative_to(folder): path for path in paths if path.is_file()}


def _download(
    source: Pretrained, revision: str | None, kept: Path | None, anew: bool = False
) -> tuple[str | None, dict[Path, Path]]:
    """Returns the commit, and each file's place in the Hub's cache. Weights that `kept` has are not downloaded."""
    hub = _import("huggingface_hub", source)
    _import("huggingface_hub.utils", source).disable_progress_bars()
    name, _, named = source.name.partition("@")

    class Bar(_import("tqdm", source).tqdm):  # type: ignore[misc]
        """Prints nothing, and moves the console's bar by the bytes that have been written."""

        def __init__(self, *given: Any, **options: Any) -> None:
            super().__init__(*given, **options | {"file": io.StringIO(), "disable": False})

        def display(self, *_: Any, **__: Any) -> None:
            if self.unit == "B" and not self.desc.startswith("Downloading"):
                stages.reached(self.n, self.total or 0)

    def get(at: str | None, patterns: list[str]) -> Path:
        # The Hub's `*` also matches a slash, and so would reach the other formats that lie in folders.
        for is_nested in sorted({"/" in each for each in patterns}):
            allowed = [CONFIG, *(each for each in patterns if ("/" in each) == is_nested)]  # or it warns of no match
            ignored = None if is_nested else ["*/*"]
            wanted = {"revision": at, "allow_patterns": allowed, "ignore_patterns": ignored, "force_download": anew}
            snapshot = Path(hub.snapshot_download(name, **wanted, tqdm_class=Bar))
            at = _commit_of(snapshot) or at
        return snapshot

    def snapshots() -> Iterator[Path]:
        """If a copy's revision is unknown or gone, it is the newest that has the same files."""
        if revision:
            with suppress(_import("huggingface_hub.errors", source).RevisionNotFoundError):
                yield get(revision, FILES[source.kind])
        yield get(named or None, FILES[source.kind])
        for commit in hub.list_repo_commits(name, revision=named or None)[1:]:
            yield get(commit.commit_id, FILES[source.kind])
        raise LookupError("no revision has the files of the earlier copy")

    try:
        snapshot = next(each for each in snapshots() if not kept or _has_files_of(each, kept, source))
        revision, found = _commit_of(snapshot), files_matching(snapshot, FILES[source.kind])
        if source.kind == "model" and not (kept and _is_usable(source, kept)):
            at = revision or named or None
            if any((get(at, [glob.escape(each)]) / each).is_file() for each in names_of_weights(snapshot)):
                get(at, [glob.escape(str(path.relative_to(snapshot))) for path in weight_files(snapshot)])
            found += weight_files(snapshot)
    except Exception as error:  # the HTTP client's errors share no base class with the Hub's
        logger.info("The download's traceback:", exc_info=True)
        raise UserError(
            f"{source} is no folder here, and could not be downloaded from the Hugging Face Hub "
            f"({first_line(error.__cause__ or error)}). Check the name and the network; a gated model needs HF_TOKEN."
        ) from None
    return revision, _by_name(snapshot, found)


def _commit_of(snapshot: Path) -> str | None:
    return snapshot.name if re.fullmatch(COMMIT, snapshot.name) else None


def _has_files_of(snapshot: Path, kept: Path, source: Pretrained) -> bool:
    names = list(map(str, _by_name(kept, files_matching(kept, FILES[source.kind]))))
    return filecmp.cmpfiles(snapshot, kept, names, shallow=False)[0] == names
