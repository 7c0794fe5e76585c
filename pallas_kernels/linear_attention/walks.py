"""The two sequential kernels: the state forward through the chunks, and its gradient back.

A warpgroup keeps 64 value features of one head's state in an accumulator, transposed. Every other
tile is then computed transposed too, so that the state is always a product's left operand, and
never leaves its registers.

With an `inverse` this is the delta rule, which writes each token's error. Without one it is linear
attention, which writes the values as they are. Either walks from `start` (or zero) to `end`, or
updates a `state` in place; and `states` gets what each chunk began with.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax

from pallas_kernels import tile
from pallas_kernels.linear_attention.axes import CHUNK, C, D, E, M, N, of_own_head
from pallas_kernels.linear_attention.gates import Gates, along
from pallas_kernels.tile import Accumulator, Kernel, Levels, Tile


def _walk(
    given: Mapping[str, Any], step: Callable[..., None], *windows: Tile | None, reverse: bool
) -> None:
    """Calls `step(state, rounded, q, k, gates, inverse, *windows)` for each chunk."""
    start, end = (given.get(name, given.get("state")) for name in ("start", "end"))
    k, states, state = given["k"], given.get("states"), tile.accumulator(E, D)
    keys = [of_own_head(given[name]) if name in given else None for name in "qk"]
    gates = Gates(**{name: given[name] for name in Gates._fields if name in given})
    if start:
        state.set(start.load(E, D))

    @tile.pipelined(*keys, gates, given.get("inverse"), *windows, carry=0)
    def _(*args: Any) -> jax.Array:
        *tiles, number = args
        rounded = state.value.astype(k.dtype)
        step(state, rounded, *tiles)
        if states:
            states.at({C: states.size(C) - 1 - number if reverse else number}).store(rounded, E, D)
        return number + 1

    if end:
        state.drain_into(end)


def _product(lhs: Any, rhs: Any, *frame: tile.Axis) -> Accumulator:
    sums = tile.accumulator(*frame)
    sums.mma(lhs, rhs)
    return sums


def _attention(scores: Accumulator, gates: Gates, dtype: Any) -> Tile:
    """How much of each token's write (N) each query (M) of the same chunk reads."""
    factors = along(gates.q_scale, M, (M, N)) * along(gates.strength, N, (M, N))
    return tile.staged((factors * gates.between() * scores.value).astype(dtype), M, N)


def _scaled(values: Tile | Accumulator, factors: Callable[..., jax.Array], dtype: Any) -> Any:
    """A left operand: the values of each token, times its `factors(axis, frame)`."""
    if isinstance(values, Accumulator):
        return (values.value * factors(M, (E, M))).astype(dtype)
    return tile.staged((values.load(M, E) * factors(M, (M, E))).astype(dtype), M, E)


def _errors(known: Accumulator, v: Tile | None, inverse: Tile, gates: Gates) -> Accumulator:
    """`inverse @ (v - known)`, where the chunk's first state has said what is `known` of a key."""
    errors = tile.accumulator(E, M)
    if v is not None:
        errors.mma(v.renamed(M, N), inverse)
    reads = known.value * -gates.reads(gates.k_scale, N, (E, N))
    errors.mma(reads.astype(inverse.dtype), inverse)
    return errors


def forward(levels: Levels, operands: Mapping[str, Any]) -> Kernel:
    """The operands decide what a walk is for:

    - With `q` and `out`, the forward pass.
    - With `states`, and for the delta rule `errors`, what the gradients need.
    - With neither, only the last state. The delta rule then takes no `v` as zero.
    """

    def step(
        state: Accumulator, rounded: jax.Array, q: Tile | None, k: Tile, gates: Gates,
        inverse: Tile | None, v: Tile, out: Tile, errors: Tile | None,
    ) -> None:  # fmt: skip
        # Products are issued ahead of the arithmetic that does not need them, so the two overlap.
        scores = None if q is None else _product(q, k.renamed(M, N), M, N)
        known = None if inverse is None else _product(rounded, k.renamed(M, N), E, N)
        outs = None if q is None else _product(rounded, q, E, M)
        attention = None if scores is None else _attention(scores, gates, k.dtype)
        written = v if inverse is None or known is None else _errors(known, v, inverse, gates)
        state.scale(gates.whole())
        if outs is not None and attention is not None:
            outs.scale(gates.reads(gates.q_scale, M, (E, M)))
            outs.mma(written.renamed(M, N) if isinstance(written, Tile) else written, attention)
        state.mma(_scaled(written, gates.writes, k.dtype), k)
        for acc, destination in ((outs, out), (written, errors)):
            if isinstance(acc, Accumulator) and destination is not None:
                acc.drain_into(destination)

    @tile.kernel(levels, {N: CHUNK}, **operands)
    def chunks_forward(**given: Any) -> None:
        _walk(given, step, *map(given.get, ("v", "out", "errors")), reverse=False)

    return chunks_forward


def backward(levels: Levels, operands: Mapping[str, Any]) -> Kernel:
    """The transpose of that, in reverse. Its states are gradients, and it can also give `dv`."""

    def step(
        dstate: Accumulator, rounded: jax.Array, q: Tile, k: Tile, gates: Gates,
        inverse: Tile | None, dout: Tile, dv: Tile | None,
    ) -> None:  # fmt: skip
        dy = None  # The gradient of what is written; after any inverse, of the values.
        if dv is not None or inverse is not None:
            scores, dy = _product(q, k.renamed(M, N), M, N), _product(rounded, k, E, M)
            attention = _attention(scores, gates, k.dtype)
            dy.scale(gates.writes(M, (E, M)))
            dy.mma(dout.renamed(M, N), attention.renamed(M, N))
        dstate.scale(gates.whole())
        reads = _scaled(dout, functools.partial(gates.reads, gates.q_scale), k.dtype)
        if inverse is None or dy is None:
            dstate.mma(reads, q)
        else:
            dy = _product(dy.value.astype(k.dtype), inverse.renamed(M, N), E, M)
            dstate.mma(reads, q)
            dstate.mma(_scaled(dy, lambda *at: -gates.reads(gates.k_scale, *at), k.dtype), k)
        if dv is not None and dy is not None:
            dy.drain_into(dv)

    @tile.kernel(levels, {N: CHUNK}, **operands)
    def chunks_backward(**given: Any) -> None:
        _walk(given, step, given["dout"], given.get("dv"), reverse=True)

    return chunks_backward
