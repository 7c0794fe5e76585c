"""What every attention kernel shares: its axes, and how a tile of products becomes logits."""

from __future__ import annotations

import dataclasses
import functools
import operator
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from pallas_kernels import tile
from pallas_kernels.attention.softmax import LOG2E
from pallas_kernels.space import indices
from pallas_kernels.space.level import Scope
from pallas_kernels.tile import Axis, Levels, Tile

# Batch, key head, query head of that key head, query, key, and the two head sizes.
B, H, G, M, N, D, E = tile.axes("b h g m n d e")


@dataclasses.dataclass(frozen=True)
class Rules:
    """A query sees the keys from `left` before it to `right` after it; None is no limit."""

    scale: float
    left: int | None = None
    right: int | None = None
    soft_cap: float | None = None
    dropout: float = 0.0

    def pending(self, scale: Any) -> Any:
        """What `Logits` leaves unbiased logits to be multiplied by. A traced scale is positive."""
        return self.soft_cap or (1.0 if isinstance(scale, float) and scale <= 0 else scale)


def survives(seed: Any, rows: jax.Array, columns: jax.Array, rate: float) -> jax.Array:
    """Whether dropout keeps each weight: a hash of its head's int32 seed and its place."""

    def mixed(x: jax.Array, multiplier: int) -> jax.Array:
        x = (x ^ lax.shift_right_logical(x, np.int32(16))) * np.uint32(multiplier).view(np.int32)
        return x ^ lax.shift_right_logical(x, np.int32(15))

    by_row = mixed(mixed(rows + seed, 0x21F0AAAD) ^ seed, 0x735A2D97)
    by_column = mixed(columns, 0x9E3779B1)
    bits = mixed(by_row + by_column, 0x7FEB352D) * np.uint32(0x846CA68B).view(np.int32)
    return bits >= np.int32(min(round(rate * 2**32), 2**32 - 1) - 2**31)


class Logits:
    """The options of one block's tile, whose registers have the axes `frame`.

    `given` may have the tiles bias, peak, mask, q_segments, kv_segments and seeds. It may also have
    these tables, each with an entry for each sequence:

    - q_lengths and kv_lengths.
    - scale, left and right, which replace those of the rules when they are traced.
    - q_live and kv_live: the range outside which the mask hides every query, or every key.
    - has_peaks: whether any row's peak is stored apart from its `lse`.
    - ranges. For each block, it has the range of the walk in which masks and segments leave
      anything, and then a range in which they hide nothing.
    """

    def __init__(
        self, rules: Rules, given: Mapping[str, Any], levels: Levels, q: Tile, *frame: Axis
    ) -> None:
        self.rules, self.given, self.frame = rules, given, frame
        self.sizes, self.step = {M: q.size(M), N: q.size(N)}, levels.tile[frame[1]]
        self.batch = batch = tile.span(B)[0]
        self.scale, self.left, self.right = (
            given[name][batch] if name in given else getattr(rules, name)
            for name in ("scale", "left", "right")
        )
        # What takes the logits to base 2. Biased ones are natural, since that might overflow them.
        self.factor = None if "bias" in given else rules.pending(self.scale) * LOG2E
        names = {M: "q_lengths", N: "kv_lengths"}
        self.lengths = {axis: given[name][batch] for axis, name in names.items() if name in given}
        self.ranges = None
        if (table := given.get("ranges")) is not None:
            number = indices.div(
                tile.span(frame[0])[0], levels.tile[frame[0]] * levels._workers(Scope.WARPGROUPS)
            )
            self.ranges = [table[batch, number, end] for end in range(4)]

    def valid(self, window: Tile) -> Tile:
        """A window that reads zeros in its sequence's padding, which need not hold numbers."""
        axis, name = (M, "q_live") if M in window.axes else (N, "kv_live")
        if name in self.given:
            window = window.within(axis, *(self.given[name][self.batch, end] for end in range(2)))
        return window.within(axis, 0, self.lengths[axis]) if axis in self.lengths else window

    def visible(self, window: Tile) -> Tile:
        """A window on the walked axis, bounded to the steps that this block's rows can see."""
        rows, walked = self.frame
        before, after = (self.left, self.right)[:: 1 if rows == M else -1]
        first, last = tile.span(rows)
        starts = [] if before is None else [first - before]
        stops = [] if after is None else [last + after]
        if self.ranges:
            starts, stops = [*starts, self.ranges[0]], [*stops, self.ranges[1]]
        if rows in self.lengths:
            stops.append(indices.select(first < self.lengths[rows], self.sizes[walked], 0))
        if starts or stops:  # Whole steps, since a part of one would have to be cleared.
            start = functools.reduce(indices.maximum, starts, 0)
            stop = indices.maximum(functools.reduce(indices.minimum, stops, self.sizes[walked]), 0)
            whole = indices.div(start, self.step), indices.cdiv(stop, self.step)
            window = window.within(walked, *(steps * self.step for steps in whole))
        return self.valid(window)

    def __call__(self, products: jax.Array) -> tuple[jax.Array, Any]:
        """Masked logits, yet to be multiplied by `factor`, and their slope under a soft cap."""
        scale, cap, slope = self.scale, self.rules.soft_cap, 1.0
        if cap:
            products, scale = jnp.tanh(products * (scale * (1 / cap))), cap
            slope = 1 - products * products
        if "bias" in self.given:
            bias = self.given["bias"].load(*self.frame).astype(jnp.float32)
            return self._masked(products * scale + bias), slope
        if isinstance(scale, float) and scale <= 0:
            products *= scale
        return self._masked(products), slope

    def weights(self, products: jax.Array, lse: jax.Array) -> tuple[jax.Array, Any]:
        """The softmax, given each query's finite `lse` as `forward` makes it; and the slope."""
        logits, slope = self(products)

        def less_peak() -> jax.Array:
            return logits - self.given["peak"].load(*self.frame)

        if self.factor is None:
            return jnp.exp2(jnp.minimum(less_peak(), 0) * LOG2E - lse), slope
        below = lax.cond(self.given["has_peaks"][self.batch] != 0, less_peak, lambda: logits)
        return jnp.exp2(below * self.factor - lse), slope

    def dropped(self, x: jax.Array) -> jax.Array:
        """Dropout, on weights or on their cotangents."""
        if not (rate := self.rules.dropout):
            return x
        places = dict(zip(self.frame, tile.coordinates(*self.frame), strict=True))
        kept = survives(self.given["seeds"].load(), places[M], places[N], rate)
        return jnp.where(kept, x * (1 / (1 - rate)), 0)

    def _masked(self, logits: jax.Array) -> jax.Array:
        left, right, given = self.left, self.right, self.given
        spans = {axis: tile.span(axis) for axis in (M, N)}
        (m_start, m_stop), (n_start, n_stop) = spans[M], spans[N]
        clear = [spans[axis][1] <= length for axis, length in self.lengths.items()]
        overhangs = self.sizes[N] % logits.shape[self.frame.index(N)] != 0
        clear += [n_stop < self.sizes[N]] * overhangs
        clear += [] if left is None else [n_start >= m_stop - 1 - left]
        clear += [] if right is None else [n_stop - 1 <= m_start + right]
        if self.ranges:
            start, stop = spans[self.frame[1]]
            clear += [start >= self.ranges[2], stop <= self.ranges[3]]
        elif "mask" in given or "q_segments" in given:
            clear.append(False)

        def mask() -> jax.Array:
            places = dict(zip(self.frame, tile.coordinates(*self.frame), strict=True))
            seen = [places[axis] < length for axis, length in self.lengths.items()]
            seen += [places[N] < self.sizes[N]] * overhangs
            seen += [] if left is None else [places[N] >= places[M] - left]
            seen += [] if right is None else [places[N] <= places[M] + right]
            if "mask" in given:
                seen.append(given["mask"].load(*self.frame) != 0)
            if "q_segments" in given:
                ids = (given[name].load(*self.frame) for name in ("q_segments", "kv_segments"))
                seen.append(operator.eq(*ids))
            return jnp.where(functools.reduce(operator.and_, seen), logits, -jnp.inf)

        return (
            lax.cond(functools.reduce(operator.and_, clear), lambda: logits, mask)
            if clear
            else logits
        )
