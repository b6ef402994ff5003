"""An optimizer that needs whole matrices: it gives each row's gradient the length 1/t."""

from dataclasses import dataclass

from ortsweep.optim.rule import UpdateRule


@dataclass(frozen=True, kw_only=True)
class Rowwise(UpdateRule):
    name = "Rowwise"
    default_decay = None
    needs_whole_matrices = True

    def update(self, piece):
        lengths = piece.gradients.norm(dim=-1, keepdim=True).clamp(min=1e-12)
        return [-piece.rate / piece.update * piece.gradients / lengths]


RULE = Rowwise
