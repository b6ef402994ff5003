"""Rewrites operators that onnxruntime-training cannot differentiate, or not well, into ones that it can."""

from ortsweep.graph.expand import elementwise, linear, movement, recurrent, reductions

EXPANSIONS = elementwise.RULES | linear.RULES | movement.RULES | recurrent.RULES | reductions.RULES
