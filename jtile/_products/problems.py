"""What the choice of a product's plan depends on. It is also the key of a tuned plan."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from jtile._products.arrangement import Arrangement
from jtile._products.numerics import Numerics
from jtile._products.plans import K, M, N


@dataclasses.dataclass(frozen=True)
class Side:
    """The operands on the M side of a product, or those on its N side.

    Attributes:
        count: How many there are.
        copies: How many matrices each has along the batch axes.
        minor: Its contiguous axis: "k", "kept", or "batch".
        row: The elements along that axis.
    """

    count: int
    copies: int
    minor: str
    row: int

    def __str__(self) -> str:
        return f"{self.count}x{self.copies} rows of {self.row} {self.minor}"


@dataclasses.dataclass(frozen=True)
class Problem:
    """`batch` products of `m` by `k` by `n`, each repeated over `folds` further contracted indices.

    Attributes:
        outputs: The bytes of a cell of each output.
        row: The elements along the outputs' contiguous axis if that is N, else 0.
        argument_bytes: The bytes that the epilogue reads.
        epilogue: About how many instructions it takes for a cell.
        reads: Whether operands go through functions.
    """

    batch: int
    m: int
    n: int
    k: int
    folds: int
    numerics: Numerics
    sides: tuple[Side, Side]
    outputs: tuple[int, ...]
    row: int
    argument_bytes: int
    epilogue: int
    reads: bool

    @property
    def itemsize(self) -> int:
        return self.numerics.dtype.itemsize

    @property
    def products(self) -> int:
        return self.sides[0].count * self.sides[1].count

    def __str__(self) -> str:
        parts = [
            f"product {self.batch}x{self.m}x{self.n}x{self.k}x{self.folds}",
            f"{self.numerics.dtype} {self.numerics.instruction}",
            f"m: {self.sides[0]}",
            f"n: {self.sides[1]}",
            f"out: {'+'.join(map(str, self.outputs))} bytes in rows of {self.row}",
        ]
        if self.epilogue or self.argument_bytes:
            parts.append(f"epilogue: {self.epilogue} steps on {self.argument_bytes} bytes")
        return ", ".join(parts + ["read functions"] * self.reads)


def describe(
    arranged: Arrangement,
    numerics: Numerics,
    weights: int,
    arguments: Sequence[Any],
    dtypes: Sequence[np.dtype],
    epilogue: int,
    reads: bool,
) -> Problem:
    sizes, (a, b, out, *_) = arranged.sizes, arranged.axes

    def extent(axes: Sequence[Any]) -> int:
        return math.prod(sizes.only(axes).shape)

    def side(axes: tuple[Any, ...], count: int) -> Side:
        minor = "k" if axes[-1] == K else "kept" if axes[-1] in (M, N) else "batch"
        return Side(
            count,
            extent([axis for axis in axes if axis in arranged.batches]),
            minor,
            sizes[axes[-1]],
        )

    sides = (side(a, 1), side(b, weights))
    return Problem(
        extent(arranged.batches),
        sizes[M],
        sizes[N],
        sizes[K],
        extent(arranged.contracted),
        numerics,
        sides if M in a else (sides[1], sides[0]),
        tuple(dtype.itemsize for dtype in dtypes),
        sizes[N] if out[-1] == N else 0,
        sum(x.size * x.dtype.itemsize for x in arguments),
        epilogue,
        reads,
    )
