"""What the choice of a product's plan depends on. It is also the key of a tuned plan."""

from __future__ import annotations

import dataclasses
import math
import statistics
from collections.abc import Sequence
from typing import Any

from jtile._products.arrangement import Arrangement
from jtile._products.numerics import Numerics
from jtile._products.plans import K, M, N
from pallas_kernels.space.codes import Packed
from pallas_kernels.space.indices import cdiv

_QUANTILES = [statistics.NormalDist().inv_cdf((number + 0.5) / 16) for number in range(16)]


@dataclasses.dataclass(frozen=True)
class Side:
    """The operands on the M side of a product, or those on its N side.

    Attributes:
        count: How many there are.
        copies: How many matrices each has along the batch axes.
        minor: Its contiguous axis: "k", "kept", or "batch".
        row: The elements along that axis.
        code: The name of its codes, if it is packed,
        bits: their width,
        block: and the extents along its kept axis and K of the blocks that a step must scale,
        scale_bytes: with the bytes that each of those has.
        taps: If its rows are gathered by a projection, how often each of its elements is read.
    """

    count: int
    copies: int
    minor: str
    row: int
    code: str = ""
    bits: int = 0
    block: tuple[int, int] | None = None
    scale_bytes: int = 0
    taps: int = 0

    def __str__(self) -> str:
        packed = f" as {self.code}" * bool(self.code) + f" in blocks of {self.block}" * bool(
            self.block
        )
        gathered = f" gathered {self.taps} times" * bool(self.taps)
        return f"{self.count}x{self.copies} rows of {self.row} {self.minor}{packed}{gathered}"


@dataclasses.dataclass(frozen=True)
class Problem:
    """`batch` products of `m` by `k` by `n`, each repeated over `folds` further contracted indices.

    Attributes:
        outputs: The bytes of a cell of each output.
        row: The elements along the outputs' contiguous axis if that is N, else 0.
        argument_bytes: The bytes that the epilogue reads.
        epilogue: About how many instructions it takes for a cell.
        reads: Whether operands go through functions.
        ragged: Which of "m", "n" and "k" is ragged, if any is. It counts all the groups' rows,
        groups: and `batch` does not count these.
        out_block: How many columns of a quantised output share a scale.
        semiring: Its name, unless it is sum-product.
        lefts: How many products make one sum. They count as `folds`, and share the stages.
        reads_sums: Whether the kernel takes whole tiles of sums as arrays, so K cannot be split.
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
    ragged: str = ""
    groups: int = 1
    out_block: int = 0
    lefts: int = 1
    semiring: str = ""
    reads_sums: bool = False

    @property
    def decoded(self) -> int | None:
        """The side that is decoded in registers, if one is."""
        packed = (number for number, side in enumerate(self.sides) if side.code)
        return next(packed, None) if self.itemsize > 1 else None

    @property
    def promotes(self) -> bool:
        return self.itemsize == 1 and (self.numerics.promotes or any(s.block for s in self.sides))

    def _group_sizes(self) -> list[float]:
        """Likely sizes of a group: the spread of a router that is balanced to within a fifth."""
        mean = getattr(self, self.ragged) / self.groups
        spread = max(2 * mean**0.5, mean / 5)
        return [max(0, round(mean + spread * z)) for z in _QUANTILES]

    def typical(self, axis: str) -> int:
        """The size of an axis; of a ragged one, that of a large group."""
        size = getattr(self, axis)
        return max(1, min(size, int(self._group_sizes()[-1]))) if axis == self.ragged else size

    def count(self, axis: str, extent: int) -> float:
        """How many tiles of an extent lie along an axis: for each group, if it is ragged."""
        size = getattr(self, axis)
        if axis != self.ragged:
            return cdiv(size, extent)
        if size < self.groups:  # Few groups have a row, and few of those a second.
            return size / self.groups
        return statistics.fmean(math.ceil(each / extent) for each in self._group_sizes())

    def tiles(self, rows: int, columns: int) -> float:
        return self.batch * self.groups * self.count("m", rows) * self.count("n", columns)

    def elements(self, number: int) -> float:
        """How many elements of one side are read. An empty group's weights are not."""
        side, axis = self.sides[number], "mn"[number]
        used = 1 if self.ragged in ("", "k", axis) else self.count(self.ragged, 2**31)
        return (
            side.count
            * side.copies
            * getattr(self, axis)
            * self.k
            * self.folds
            * used
            / (side.taps or 1)
        )

    @property
    def cells(self) -> int:
        return self.batch * self.m * self.n * (self.groups if self.ragged == "k" else 1)

    @property
    def least_bytes(self) -> float:
        read = sum(
            self.elements(n) * (s.bits / 8 or self.itemsize) for n, s in enumerate(self.sides)
        )
        return read + self.cells * sum(self.outputs) + self.argument_bytes

    @property
    def itemsize(self) -> int:
        return self.numerics.dtype.itemsize

    @property
    def products(self) -> int:
        return self.sides[0].count * self.sides[1].count

    def __str__(self) -> str:
        """The key in users' tuning files, which a change to any word here would orphan."""
        parts = [
            f"product {self.batch}x{self.m}x{self.n}x{self.k}x{self.folds}",
            f"{self.numerics.dtype} {self.numerics.instruction}",
            f"m: {self.sides[0]}",
            f"n: {self.sides[1]}",
            f"out: {'+'.join(map(str, self.outputs))} bytes in rows of {self.row}",
        ]
        if self.epilogue or self.argument_bytes:
            parts.append(f"epilogue on {self.argument_bytes} bytes")
        flags = {
            self.semiring: self.semiring,
            "read functions": self.reads,
            f"{self.ragged} in {self.groups} groups": self.ragged,
            "promoted": self.promotes,
            f"quantised in blocks of {self.out_block}": self.out_block,
        }
        return ", ".join(parts + [text for text, applies in flags.items() if applies])


def describe(
    arranged: Arrangement,
    numerics: Numerics,
    lefts: int,
    weights: int,
    operands: Sequence[Any],
    outs: Sequence[Any],
    epilogue: int,
    reads: bool,
    taps: int,
) -> Problem:
    """Several `lefts`, each with a weight of its own, count as a longer contraction."""
    sizes, (a, b, out, *_) = arranged.sizes, arranged.axes

    def extent(axes: Sequence[Any]) -> int:
        return math.prod(sizes.only(axes).shape)

    def side(axes: tuple[Any, ...], x: Any, count: int) -> Side:
        last = axes[x.order[-1] if isinstance(x, Packed) else -1]
        minor = "k" if last == K else "kept" if last in (M, N) else "batch"
        copies = extent([axis for axis in axes if axis in arranged.batches])
        if not isinstance(x, Packed):
            return Side(count, copies, minor, sizes[last])
        block = {
            a: min(n or sizes[a], sizes[a]) for a, n in zip(axes, x.scales[0].block, strict=True)
        }
        kept, depth = block[M if M in axes else N], block[K]
        is_late = depth == sizes[K] and kept in (1, sizes[M if M in axes else N])
        return Side(
            count,
            copies,
            minor,
            sizes[last],
            x.code.name,
            x.code.bits,
            None if is_late else (kept, depth),
            sum(part.array.dtype.itemsize for part in (x.scales[0], x.zeros) if part),
        )

    left = dataclasses.replace(side(a, operands[0], 1), taps=taps)
    sides = left, side(b, operands[lefts], weights // lefts)
    groups = arranged.groups
    count = sizes[groups.by] if groups else 1
    return Problem(
        extent(arranged.batches) // count,
        sizes[M],
        sizes[N],
        sizes[K],
        extent(arranged.contracted) * lefts,
        numerics,
        sides if M in a else (sides[1], sides[0]),
        tuple(1 if isinstance(x, Packed) else x.dtype.itemsize for x in outs),
        sizes[N] if out[-1] == N else 0,
        sum(x.size * x.dtype.itemsize for x in operands[lefts + weights :]),
        epilogue,
        reads,
        groups.axis.name if groups else "",
        count,
        (outs[0].scales[0].block[-1] or 0) if isinstance(outs[0], Packed) else 0,
        lefts,
    )
