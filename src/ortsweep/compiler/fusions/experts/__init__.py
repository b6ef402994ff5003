"""Mixtures of experts. This pattern is replaced before the gradient is built, since it changes what is computed.

routing     the dense form of the export, as the operators of `ir/experts.py`
gradients   their gradients, for the gradient builder
lowering    their form for each target, once the padding is gone
standard    the products in standard operators
"""

from ortsweep.compiler.fusions.fusion import Fusion
from ortsweep.ir.experts import MOVES, PRODUCTS

FUSION = Fusion(tokenwise=("Route", *MOVES, *PRODUCTS))
