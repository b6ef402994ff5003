"""Whether a trial can start from weights that were trained under LoRA."""

from collections.abc import Iterable

from ortsweep.errors import UserError
from ortsweep.ir.adapters import is_adapter
from ortsweep.ir.program import Program


def check_stored_adapters(stored: Iterable[str], scale: float, program: Program, setting: str) -> None:
    """Adapters that are left out, or are scaled otherwise, would silently make another model of the checkpoint."""
    if lost := [name for name in stored if is_adapter(name) and name not in program.trainable]:
        raise UserError(
            f"{setting} has adapters that this trial would lose, such as '{lost[0]}'. Give it the same `lora`. "
            "To go on from the merged weights instead, run `ortsweep export`, and name what that makes as the model."
        )
    if scale != program.adapters.scale:
        raise UserError(
            f"{setting} has adapters with the scale {scale:g}, and this trial's `lora.alpha` over `lora.rank` makes it "
            f"{program.adapters.scale:g}. Give it the same `lora`."
        )
