"""Which day a chat template writes into the samples.

An earlier release let it write the day of the conversion. Such samples keep their day for as long as they come out the
same, so that the trials that learnt from them stand.
"""

from collections.abc import Callable
from datetime import date, timedelta
from pathlib import Path

from ortsweep.store import records
from ortsweep.store.description import read_description
from ortsweep.store.paths import RECEIPTS, TOKENIZER, digests_in
from ortsweep.store.receipts import Product

CLOCK = "strftime_now"  # the function that a template calls
TEMPLATE_DATE = "template_date"  # in dataset.json, if it does
USUAL_DAY = date(2024, 7, 26)  # which Llama 3's templates write where there is no clock


def convert_on_one_day(folder: Path, convert: Callable[[date], None]) -> None:
    """Has `convert` fill the folder of converted data, on an earlier day if that gives earlier training samples."""
    output_dir = folder.parents[1]
    earlier = _earlier_samples(output_dir, folder.name)
    for day in [*dict.fromkeys(day for days in earlier.values() for day in days if day != USUAL_DAY), USUAL_DAY]:
        convert(day)
        if TEMPLATE_DATE not in read_description(folder):
            return
        if (samples := digests_in(output_dir).of_path(folder / "train")) in earlier:
            break
    records.write(_record_of(output_dir, folder.name), {"samples": samples, "day": day.isoformat()})


def _earlier_samples(output_dir: Path, own_id: str) -> dict[str | None, list[date]]:
    """The hashes of training samples, each with the days that it may hold. A renamed trial takes over from others'."""
    found = {}
    for file in sorted((output_dir / RECEIPTS).glob("convert/[!.]*.json"), key=lambda each: each.stem != own_id):
        if record := records.read_if_whole(_record_of(output_dir, file.stem)):
            found[record["samples"]] = [date.fromisoformat(record["day"])]
        elif _may_be_dated(output_dir / "data" / file.stem / TOKENIZER, file.stem == own_id):
            receipt = Product(output_dir, f"convert/{file.stem}", dict, list).receipt()
            if receipt and any(name.endswith(TOKENIZER) and digest for name, digest in receipt.outputs.items()):
                # The job may have run through midnight, or in another time zone.
                ended = date.fromtimestamp(file.stat().st_mtime)
                found[receipt.outputs.get(f"data/{file.stem}/train")] = [ended + timedelta(x) for x in (0, -1, 1)]
    return found


def _may_be_dated(tokenizer: Path, if_deleted: bool) -> bool:
    if not tokenizer.is_dir():
        return if_deleted
    return any(CLOCK.encode() in path.read_bytes() for path in tokenizer.rglob("*.jinja"))


def _record_of(output_dir: Path, data_id: str) -> Path:
    return output_dir / RECEIPTS / "days" / f"{data_id}.json"
