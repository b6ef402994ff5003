"""A job's receipt: the hashes of what it read and of what it wrote. Only a matching receipt lets a result stand."""

import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path

from ortsweep.errors import Damaged, UserError
from ortsweep.files import read_record, write_record
from ortsweep.logs import noting_warnings
from ortsweep.store.digests import Digests
from ortsweep.store.hashes import Hashes
from ortsweep.store.paths import RECEIPTS, digests_in
from ortsweep.store.reads import Reads, in_words, state_of

FORMAT_VERSION = 2
NOT_MADE = "it has no receipt"


@dataclass(frozen=True)
class Receipt:
    """The contents of a file in `receipts/`. The mappings' values are hashes."""

    sources: Hashes  # of what the settings name, by a word for messages
    also_read: Reads  # of what only the job could know of
    outputs: dict[str, str | None]  # of files and folders, from the output folder
    warnings: list[str] | None = None  # as the job logged them. Version 1 kept none


@dataclass(frozen=True)
class Product:
    """What one job makes. `key` names its receipt, such as "convert/1a2b3c4d5e"."""

    output_dir: Path
    key: str
    sources: Callable[[], Hashes]
    """Hashes what the product is made from. It may leave out a source that is allowed to be gone."""
    outputs: Callable[[], Iterable[Path]]
    """Lists the files and folders that count at present. The first is an output of the job's rule."""
    digest_of_output: Callable[[Digests, Path], str | None] = Digests.of_path
    resumes: bool = False
    """Whether a repeated job builds on the last one's work, so that the warnings about that still hold."""

    @property
    def file(self) -> Path:
        return self.output_dir / RECEIPTS / f"{self.key}.json"

    def receipt(self) -> Receipt | None:
        """Reads the receipt. A damaged one counts as none."""
        try:
            return Receipt(**read_record(self.file, FORMAT_VERSION))
        except (FileNotFoundError, Damaged, TypeError):
            return None

    def name_of(self, output: Path) -> str:
        """Returns an output's key in the receipt."""
        return str(output.relative_to(self.output_dir))

    def fault(self) -> str | None:
        """Says why the job must run, or returns None if its result stands. It changes no result."""
        if (receipt := self.receipt()) is None:
            return NOT_MADE
        digests = digests_in(self.output_dir)
        try:
            for what, digest in self.sources().items():
                if receipt.sources.get(what) != digest:
                    return f"the {what} changed"
            for name, recorded in receipt.also_read.items():
                if state_of(name, digests) != recorded:
                    return f"{in_words(name)} changed"
            return self._damage(receipt)
        except (OSError, Damaged):
            return "something that it is made from is missing or damaged"

    def damage(self) -> str | None:
        """Says which output is not as the job left it, whatever has become of the sources. None if all are."""
        return self._damage(receipt) if (receipt := self.receipt()) else None

    def _damage(self, receipt: Receipt) -> str | None:
        digests = digests_in(self.output_dir)
        for path in self.outputs():
            recorded = receipt.outputs.get(self.name_of(path))
            if recorded and (found := self.digest_of_output(digests, path)) != recorded:
                return f"{path} {'was altered or damaged' if found else 'is missing'}"
        return None

    @contextmanager
    def making(self) -> Iterator[Reads]:
        """Wraps the job, and writes the receipt if it succeeds. The job may add to the `also_read` that this yields.

        The sources are hashed first, so that an edit while the job runs makes it run again.
        """
        try:
            sources = self.sources()
        except OSError as error:
            raise UserError(f"{error.filename} cannot be read: {error.strerror}. Mend that, and run again.") from None
        last, also_read = self.receipt() if self.resumes else None, Reads()
        warnings = list(last.warnings or []) if last and sources.items() <= last.sources.items() else []
        with noting_warnings(warnings):
            yield also_read
        digests = digests_in(self.output_dir)
        outputs = {self.name_of(path): self.digest_of_output(digests, path) for path in self.outputs()}
        write_record(self.file, FORMAT_VERSION, asdict(Receipt(sources, also_read, outputs, warnings)))

    def hash_files(self, paths: Iterable[Path]) -> Reads:
        """Hashes files for `also_read`. Their names are relative, so that a copy of the project checks its own."""
        digests = digests_in(self.output_dir)
        return {name: digests.of_path(Path(name)) for name in sorted(set(map(os.path.relpath, paths)))}


class Faults:
    """Checks each product once, since many trials share one, and a check may look at every image of a dataset."""

    def __init__(self) -> None:
        self._found: dict[str, str | None] = {}

    def of(self, product: Product) -> str | None:
        if product.key not in self._found:
            self._found[product.key] = product.fault()
        return self._found[product.key]

    def first_of(self, products: Iterable[Product]) -> str | None:
        """Takes no further product once one has a fault."""
        return next(filter(None, map(self.of, products)), None)
