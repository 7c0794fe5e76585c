"""Launches the kernels of `paged_attention`.

A sequence with a few queries is cut into pieces, so that its keys spread over the GPU, and a second
kernel merges those. One with many has work enough without that, and takes the dense forward kernel.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jtile._attention import arguments, tilings
from jtile._attention.arguments import Collector, Fixed
from jtile._targets import Target
from pallas_kernels.attention import forward, masks, paged, scores, softmax
from pallas_kernels.attention.axes import B, D, E, G, H, M, N
from pallas_kernels.attention.options import Options
from pallas_kernels.attention.paged import P
from pallas_kernels.mapreduce import Input, Result, mapreduce
from pallas_kernels.space.axes import Space
from pallas_kernels.space.groups import stops as group_stops
from pallas_kernels.space.indices import cdiv
from pallas_kernels.tile import TABLE, Groups, Kernel, Levels, Pages

FP8 = tuple(map(np.dtype, (jnp.float8_e4m3fn, jnp.float8_e5m2)))
_PIECE = 3072  # Keys. Shorter pieces balance better, but each has a start and an end to pay for.
_MAX_ROUNDS = 8
_WORKSPACE_BYTES = 32 * 2**20
_FEW = 4  # Tokens. In a mixed batch, a sequence with more is a prompt.
_MANY = 128  # Tokens. Where all sequences have as many, they are prompts from here up.


@dataclasses.dataclass(frozen=True)
class Cache:
    """`given` has the arrays of a `Paged` operation by name, none of them empty."""

    target: Target
    fixed: Fixed
    value_size: int
    given: Mapping[str, jax.Array]

    @property
    def _pools(self) -> list[jax.Array]:
        return [self.given[name] for name in "kv" if name in self.given]

    def _queries(self, q: jax.Array) -> jax.Array:
        """fp8 widens to float16 in one instruction."""
        return q.astype(jnp.float16) if self.given["k"].dtype in FP8 else q

    def attend(self, q: jax.Array, counts: jax.Array | None) -> jax.Array:
        lengths = self.given["lengths"]
        if counts is not None:
            return self._mixed(q, group_stops(counts, len(q)))
        if (t := q.shape[1]) < _MANY or q.dtype == np.float32:
            return self._in_pieces(q, t, lengths)
        stops = t * jnp.arange(1, len(q) + 1, dtype=jnp.int32)
        return self._prompts(lax.collapse(q, 0, 2), stops, lengths).reshape(*q.shape[:-1], -1)

    def _mixed(self, q: jax.Array, stops: jax.Array) -> jax.Array:
        """Each kernel sees the other's sequences as empty."""
        lengths, counts = self.given["lengths"], jnp.diff(stops, prepend=0)
        # Short sequences are padded to `few` tokens: as many as cost no more rows, or the mean.
        free = 64 // (q.shape[1] // len(self.given["k"]))
        few = min(_FEW, len(q), max(1, free, len(q) // len(stops)))
        is_long, out = counts > few, jnp.zeros((*q.shape[:-1], self.value_size), q.dtype)
        if len(q) > few:  # Neighbouring short sequences make one group, and so fewer empty tiles.
            is_edge = is_long | jnp.append(is_long[1:], True)
            edges = lax.cummax(jnp.where(is_edge, stops, 0))
            out = self._prompts(q, edges, jnp.where(is_long, lengths, 0))
        behind = jnp.arange(few, 0, -1, dtype=jnp.int32)
        is_short = ~is_long & (counts > 0)
        rows = jnp.where(
            is_short[:, None] & (behind <= counts[:, None]), stops[:, None] - behind, len(q)
        )
        own = q.at[rows].get(mode="fill", fill_value=0)
        own = self._in_pieces(own, counts, jnp.where(is_short, lengths, 0))
        return out.at[rows].set(own, mode="drop")

    def _prompts(self, q: jax.Array, stops: jax.Array, lengths: jax.Array) -> jax.Array:
        """For `[tokens, heads, d]`, where each sequence's tokens end at its stop."""
        given, (tokens, heads, d), count = self.given, q.shape, len(self.given["k"])
        sizes, add = jnp.diff(stops, prepend=0), Collector({"b": len(stops), "h": heads}, {})
        shift = lengths - stops  # From a token's number to its place in its sequence.
        left, first = None, None
        if "left" in given:
            left = add.scalar("left", given["left"] - shift, "b")
            first = add.scalar("first", jnp.maximum(lengths - sizes - given["left"], 0), "b")
        base = arguments.options(Fixed(self.fixed.scale, self.fixed.cap), add, {})
        k_scale, v_scale, sink = (
            add.scalar(name, given[name].repeat(heads // len(given[name])), "h")
            if name in given
            else None
            for name in ("k_scale", "v_scale", "sinks")
        )
        window = masks.Window(left, add.scalar("right", shift, "b"))
        extent = masks.Extent(N, first, add.scalar("lengths", lengths, "b"))
        each = (scores.Times(k_scale),) * bool(k_scale) + base.scores
        options = Options(base.scale, each, (window, extent), sink, gain=v_scale or 1.0)
        axes = {"q": (M, H, G, D), "k": (H, N, D)} | ({"v": (H, N, E)} if "v" in given else {})
        axes |= {"sizes": Groups(M, by=B), "table": Pages(N, by=B)}
        axes |= dict.fromkeys(add.arrays, TABLE) | {"out": (M, H, G, E)}
        own = Space({G: heads // count, D: d, E: self.value_size})
        levels = tilings.levels_for_prompts(
            own, given["k"].dtype.itemsize, "v" in given, self.target
        )
        queries = self._queries(q).reshape(tokens, count, -1, d)
        (out,) = self.target.launch(
            forward.forward(levels, options, axes),
            (queries, *self._pools, sizes, given["table"], *add.arrays.values()),
            out=jax.ShapeDtypeStruct((*queries.shape[:-1], self.value_size), q.dtype),
        )
        return out.reshape(tokens, heads, -1)

    def _in_pieces(self, q: jax.Array, counts: Any, lengths: jax.Array) -> jax.Array:
        """For `[b, t, heads, d]`, of whose tokens the last `counts` matter."""
        given, target, e, left = self.given, self.target, self.value_size, self.fixed.left
        (b, t, heads, d), (groups, _, page, _) = q.shape, given["k"].shape
        rows, capacity = t * heads // groups, given["table"].shape[1] * page
        pool = Space({M: rows, D: d, E: e}), given["k"].dtype.itemsize, "v" in given
        levels = tilings.levels_for_pieces(*pool, target)
        seen = capacity if left is None else min(capacity, left + t)
        # The GPU takes whole rounds of pieces, whose length is chosen at run time to make so many.
        blocks = groups * cdiv(rows, 64)  # For each piece.
        in_a_round = max(1, target.device.sms // blocks)
        rounds = min(max(1, b * seen // (in_a_round * _PIECE)), _MAX_ROUNDS)
        most = min(cdiv(b * seen, levels.tile[N]), _WORKSPACE_BYTES // (t * heads * e * 4))
        count = max(1, min(target.device.sms * rounds // blocks, most))
        pieces, bounds = _pieces(lengths, given.get("left"), counts, count, levels.tile[N])
        queries = self._queries(q).reshape(b, t, groups, -1, d).swapaxes(1, 2)
        tables = [given["k_scale"]] if "k_scale" in given else []
        kernel = paged.paged(
            levels, heads // groups, self.fixed.scale, self.fixed.cap, given.keys()
        )
        # Where two workers share the values, the rows' peaks and totals are added to zeros.
        vector = jnp.zeros if e > levels.tile.get(E, e) else jax.ShapeDtypeStruct
        parts, *rest = target.launch(
            kernel,
            (pieces, given["table"], bounds, *tables, lax.collapse(queries, 2, 4), *self._pools),
            out=jax.ShapeDtypeStruct((count + b, groups, rows, e), jnp.float32),
            **dict.fromkeys(("peak", "total"), vector((count + b, groups, rows), jnp.float32)),
        )
        parts, rest = parts.reshape(count + b, -1, e), [x.reshape(count + b, -1) for x in rest]
        by_row = {
            name: given[name].reshape(groups, -1).repeat(repeats, 0).ravel()
            for name, repeats in (("v_scale", rows), ("sinks", t))
            if name in given
        }
        (out,) = target.launch(
            _merge(tilings.levels_for_merging(cdiv(count, b), e, target), tuple(by_row)),
            (bounds, *rest, parts, *by_row.values()),
            out=jax.ShapeDtypeStruct((b, groups * rows, e), q.dtype),
        )
        return out.reshape(b, groups, t, -1, e).swapaxes(1, 2).reshape(b, t, heads, e)


def _merge(levels: Levels, rows: tuple[str, ...]) -> Kernel:
    """Folds each sequence's pieces in a fixed order. `rows` names what else `finished` takes."""

    def finish(partial: softmax.State, *values: jax.Array) -> jax.Array:
        return softmax.finished(partial, **dict(zip(rows, values, strict=True)))

    axes = {"peaks": (P, M), "totals": (P, M), "parts": (P, M, E)} | dict.fromkeys(rows, (M,))
    inputs = {name: Input(own) for name, own in axes.items()}
    out = Result(("out",), (B, M, E), softmax.PARTIAL, jnp.float32, finish, rows)
    frame = (P, M, E) if levels.tile[P] > 1 else (M, E)
    kernel = mapreduce(levels, {}, frame, (P,), inputs, [out], lambda *x: [tuple(x[2])], B)
    return dataclasses.replace(kernel, name="paged_merge")


def _pieces(
    lengths: jax.Array, left: jax.Array | None, t: Any, count: int, step: int
) -> tuple[jax.Array, jax.Array]:
    """How many pieces each sequence has, of about `count` in all, and the kernels' bounds."""
    window = [] if left is None else [left, jnp.maximum(lengths - t - left, 0)]
    first = window[1] // step * step if window else jnp.zeros_like(lengths)
    steps = cdiv(lengths - first, step)
    even = jnp.maximum(cdiv(steps.sum(dtype=jnp.int32), count), 1)
    # A small remainder is shared among a sequence's pieces: one more could cost a whole round.
    pieces = cdiv(steps - jnp.minimum(even, steps) // 16, even)
    keys = cdiv(steps, jnp.maximum(pieces, 1)) * step
    # A running sum, in a form that XLA fuses with the rest.
    is_earlier = jnp.tri(len(pieces), k=-1, dtype=bool)
    before = jnp.where(is_earlier, pieces[None], 0).sum(1, dtype=jnp.int32)
    columns = [before, before + pieces, lengths, first, keys, *window]
    return pieces, jnp.stack(columns, 1)
