"""Attention, with its masks, its dropout and its gradient."""

from ortsweep.compiler.fusions.attention import native, torch
from ortsweep.compiler.fusions.fusion import Fusion

FUSION = Fusion(40, native=native.fuse_attention, torch=torch.fuse_attention)
