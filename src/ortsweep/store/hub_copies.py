"""A copy from the Hugging Face Hub keeps its revision and its files, however often the job that fetches it runs."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from ortsweep.config.identity import digest_of
from ortsweep.files import remove
from ortsweep.store import migrate, products, records
from ortsweep.store.paths import RECEIPTS, digests_in
from ortsweep.store.pretrained import FILES

COMMIT = "[0-9a-f]{40}"
_ASKED_FOR = digest_of(FILES)  # so that copies are completed whenever that list grows


@dataclass(frozen=True)
class HubCopy:
    """One folder in `pretrained/`."""

    folder: Path

    @property
    def aside(self) -> Path:
        """Where the files wait while the job runs, since Snakemake deletes a job's output first."""
        return self.folder.with_name(f".{self.folder.name}.earlier")

    @property
    def revision(self) -> str | None:
        """The commit that it was fetched from."""
        if revision := records.read_if_whole(self._origin).get("revision"):
            return str(revision)
        return migrate.revision_in_log(self._output_dir / "logs/pretrained" / f"{self.folder.name}.log")

    @property
    def is_complete(self) -> bool:
        """Whether the Hub was asked for every file that counts."""
        return records.read_if_whole(self._origin).get("asked_for") == _ASKED_FOR

    def gap(self, is_about_to_be_read: Callable[[], object]) -> str | None:
        """Says why it must be completed. If that has failed once, it is tried again only before a job reads it."""
        has_failed = records.read_if_whole(self._origin).get("has_failed")
        if not self.folder.is_dir() or self.is_complete or (has_failed and not is_about_to_be_read()):
            return None
        return "it may lack files that an earlier release did not fetch"

    def undamaged(self) -> Path | None:
        """Returns the folder that holds the files as they were fetched, if one does."""
        product = products.hub_copy(self._output_dir, self.folder.name)
        recorded = receipt.outputs.get(product.name_of(self.folder)) if (receipt := product.receipt()) else None
        folders, digests = filter(Path.is_dir, (self.folder, self.aside)), digests_in(self._output_dir)
        return next((each for each in folders if not recorded or digests.of_path(each) == recorded), None)

    def set_aside(self) -> None:
        """Saves the files and the revision before Snakemake deletes the job's output and log."""
        if (revision := self.revision) and not self._origin.exists():
            records.write(self._origin, {"revision": revision})
        if self.folder.is_dir():
            remove(self.aside)
            self.folder.rename(self.aside)

    def record(self, revision: str | None, is_complete: bool) -> None:
        """Ends a fetch."""
        outcome = {"asked_for": _ASKED_FOR} if is_complete else {"has_failed": True}
        records.write(self._origin, {"revision": revision, **outcome})
        remove(self.aside)

    @property
    def _output_dir(self) -> Path:
        return self.folder.parents[1]

    @property
    def _origin(self) -> Path:
        return self._output_dir / RECEIPTS / "revisions" / f"{self.folder.name}.json"
