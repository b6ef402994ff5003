"""Rewrites operators that onnxruntime-training cannot differentiate, or not well, into ones that it can."""

from ortsweep.compiler.autodiff.expand import elementwise, linear, movement, recurrent, reductions

EXPANSIONS = elementwise.REWRITES | linear.REWRITES | movement.REWRITES | recurrent.REWRITES | reductions.REWRITES
