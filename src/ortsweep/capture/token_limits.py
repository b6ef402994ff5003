"""Which texts a Hugging Face model can take. That is stored with its export, and checked whenever that is reused."""

from typing import NamedTuple

from ortsweep.data.labels import values_of
from ortsweep.data.shards.reader import Shards
from ortsweep.errors import UserError
from ortsweep.store.pretrained import Pretrained


class TokenLimits(NamedTuple):
    """What the tokens must keep to."""

    feature: str  # the shards' tensor that holds them
    rows: int  # of the embedding
    positions: int  # or 0 if the model sets no limit

    def check(self, source: Pretrained, shards: Shards) -> None:
        """Reads all samples, and refuses texts that the model cannot take."""
        if (highest := max(int(chunk.max()) for chunk in values_of(shards, self.feature))) >= self.rows:
            raise UserError(
                f"The data holds the token {highest}, but {source} knows only {self.rows} tokens. "
                "Use its own tokenizer."
            )
        if 0 < self.positions < (length := (1, *shards.features[self.feature].shape)[-1]):
            raise UserError(
                f"The samples have {length} tokens, but {source} takes {self.positions}. Lower `data.context`."
            )
