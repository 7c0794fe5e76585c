"""Attention's options inside a kernel: which tiles a block visits, and each tile's logits."""

from __future__ import annotations

import dataclasses
import functools
import operator
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from pallas_kernels import tile
from pallas_kernels.attention import masks
from pallas_kernels.attention.axes import B, G, H, M, N
from pallas_kernels.attention.options import Operand, Options, Reading
from pallas_kernels.attention.softmax import LOG2E
from pallas_kernels.space import indices
from pallas_kernels.space.level import Scope
from pallas_kernels.tile import Axis, Levels, Table, Tile


class Logits:
    """For a block whose tiles have the axes `frame`: it owns the first, and walks the second.

    `given` has the operands that the options name.
    """

    def __init__(
        self, options: Options, given: Mapping[str, Any], levels: Levels, q: Tile, *frame: Axis
    ) -> None:
        self.unbound, self.given, self.frame, self.size = options, given, frame, q.size
        self.extents = {axis: extent_of(levels, axis) for axis in frame}
        self.walks_heads = any(G in level.axes for level in levels._of(Scope.WALK))
        self.scalars = {x: self._scalar(x) for x in options.operands if x.kind == "scalar"}
        self.options = options.bound(self._value)
        # What takes the logits to base 2. Without one they are in base e, and may be huge.
        self.factor = None if self.options.factor is None else self.options.factor * LOG2E

    def _head(self) -> tuple[jax.Array, jax.Array]:
        return tile.span(B)[0], tile.span(H)[0] * self.size(G) + tile.span(G)[0]

    def _scalar(self, operand: Operand) -> jax.Array:
        place = dict(zip("bh", self._head(), strict=True))
        return self.given[operand.name][tuple(map(place.get, operand.letters))]

    def _value(self, operand: Operand) -> Any:
        if operand.kind == "tile":
            return lambda: self.given[operand.name].load(*self.frame)
        if operand.kind == "table":
            return self.given[operand.name]
        is_stale = self.walks_heads and "h" in operand.letters
        return self._scalar(operand) if is_stale else self.scalars[operand]

    def cells(self) -> list[jax.Array]:
        """The indices of the current tile's queries and keys."""
        places = dict(zip(self.frame, tile.coordinates(*self.frame), strict=True))
        return [places[M], places[N]]

    def valid(self, window: Tile) -> Tile:
        """A window that reads zeros in its sequence's padding, which need not hold numbers."""
        axis = M if M in window.axes else N
        for ends in filter(None, (mask.padding(axis) for mask in self.options.masks)):
            window = window.within(axis, *ends)
        return window

    def walk(self, first: Tile, *rest: Tile | None, carry: Any = None) -> Callable[..., Any]:
        """`pipelined`, over the tiles in which this block's rows may see anything."""
        (rows, walked), tiles = self.frame, self.options.tiles
        step, size = self.extents[walked], self.size(walked)
        if tiles:
            row = (*self._head(), indices.div(tile.span(rows)[0], masks.SIDE))
            count, each = tiles.steps[row], masks.SIDE // step

            def number(n: Any) -> Any:
                return tiles.numbers[*row, indices.div(n, each)] * each + indices.rem(n, each)
        else:
            start, stop = self.options.reach(walked, tile.span(rows), size)
            skipped = indices.div(start, step)
            count = indices.select(start < stop, indices.cdiv(stop, step) - skipped, 0)

            def number(n: Any) -> Any:
                return skipped + n

        listed = {walked: (count, number)}
        return tile.pipelined(self.valid(first), *rest, carry=carry, tiles=listed)

    def _run(self, scores: tile.Accumulator) -> tuple[Options, list[Any], jax.Array]:
        """The options at this step, each score's results, and the last of those, masked."""
        options, spans = self.unbound.bound(self._value), []
        for axis in (M, N):
            spans.append((start := tile.span(axis)[0], start + self.extents[axis]))
            # Past the edge a key's logit is finite, and a function of a query's may be anything.
            if self.size(axis) % self.extents[axis] and (axis == N or self.factor is None):
                edge = masks.Extent(axis, None, self.size(axis))
                options = dataclasses.replace(options, masks=(*options.masks, edge))
        clear = [mask.hides_none(*spans) for mask in options.masks]
        if options.tiles:
            corner = (indices.div(start, masks.SIDE) for start, _ in spans)
            clear.append(options.tiles.kinds[*self._head(), *corner] == masks.FULL)
        is_clear = functools.reduce(operator.and_, clear, True)  # Known before the product is.
        results = list(options.logits(scores.value, *self.cells()))
        logits = results[-1][0]

        def masked() -> jax.Array:
            return jnp.where(options.sees(*self.cells()), logits, -jnp.inf)

        return options, results, lax.cond(is_clear, lambda: logits, masked) if clear else logits

    def __call__(self, scores: tile.Accumulator) -> jax.Array:
        """The masked logits of the current tile's products, yet to be multiplied by `factor`."""
        return self._run(scores)[2]

    def weights(
        self, scores: tile.Accumulator, lse: jax.Array, peak: Tile, has_peaks: Table
    ) -> tuple[jax.Array, Any, list[Reading]]:
        """The softmax, from the forward pass's finite `lse` and its `peak`.

        Also the logits' derivatives: by the scaled products, and by the floats that scores read.
        They are zero where the weight is, for a function may have none there.
        """
        options, results, logits = self._run(scores)

        def less_peak() -> jax.Array:
            return logits - peak.load(*self.frame)

        if self.factor is None:
            p = jnp.exp2(jnp.minimum(less_peak(), 0) * LOG2E - lse)
        else:
            below = lax.cond(has_peaks[tile.span(B)[0]] != 0, less_peak, lambda: logits)
            p = jnp.exp2(below * self.factor - lse)
        slope, readings = 1.0, []
        i, j = self.cells()
        for score, (x, factor), (y, _) in zip(options.scores, results, results[1:], strict=False):
            own, new = score.slopes(x, factor, y, i, j)
            slope, readings = slope * own, [r._replace(slope=r.slope * own) for r in readings] + new

        def safe(slope: Any) -> Any:
            is_safe = self.factor is not None or not jnp.ndim(slope)
            return slope if is_safe else jnp.where(p == 0, 0, slope)

        return p, safe(slope), [r._replace(slope=safe(r.slope)) for r in readings]

    def dropped(self, x: jax.Array) -> jax.Array:
        """Dropout, on weights or on their cotangents."""
        dropout = self.unbound.dropout and self.unbound.bound(self._value).dropout
        return dropout(x, *self.cells()) if dropout else x


def extent_of(levels: Levels, axis: Axis) -> int:
    """A block's extent along an axis, at one step."""
    is_cut = any(axis in level.axes for level in levels._of(Scope.WARPGROUPS))
    return levels.tile[axis] * (levels._workers(Scope.WARPGROUPS) if is_cut else 1)
