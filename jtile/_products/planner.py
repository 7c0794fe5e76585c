"""Chooses a plan for a product."""

from __future__ import annotations

from jtile._products.arrangement import Arrangement
from jtile._products.numerics import Numerics
from jtile._products.plans import MatmulPlan
from jtile._targets import Target


def choose(arrangement: Arrangement, numerics: Numerics, target: Target) -> MatmulPlan:
    depth = 128 // numerics.dtype.itemsize
    if target.backend != "hopper":
        return MatmulPlan(tile=(128, 128, 128), warpgroups=(1, 1, 1))
    if numerics.instruction == "registers":
        return MatmulPlan(tile=(128, 64, 32), warpgroups=(1, 2, 1))
    return MatmulPlan(tile=(64, 256, depth))
