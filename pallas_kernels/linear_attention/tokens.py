"""The recurrence itself, a token at a time: the definition, and the kernel that decodes."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from pallas_kernels import tile
from pallas_kernels.linear_attention.axes import D, E, of_own_head
from pallas_kernels.tile import Kernel, Levels, Tile

EPSILON = 1e-6  # Under the root of a norm.


class Token(NamedTuple):
    """One head's part of a token, shaped to broadcast over its state of (key, value) features."""

    q: Any
    k: Any
    v: Any
    g: Any
    beta: Any = None  # Only the delta rule has it.


type Step = Callable[[jax.Array, Token], tuple[jax.Array, jax.Array]]


def advance(state: jax.Array, token: Token, scale: float, normalizes: bool) -> tuple[Any, Any]:
    """The next state, and the token's output as a row."""
    q, k, v, g, beta = token
    if normalizes:
        q, k = (x * lax.rsqrt((x * x).sum(0, keepdims=True) + EPSILON) for x in (q, k))
    state = jnp.where(g == -jnp.inf, 0, state * jnp.exp(g))
    if beta is not None:  # Only what the state does not yet say of this key is written.
        v = beta * (v - (k * state).sum(0, keepdims=True))
    state = state + k * v
    return state, scale * (q * state).sum(0, keepdims=True)


def by_tokens(levels: Levels, step: Step, operands: Mapping[str, Any]) -> Kernel:
    """Takes the steps from `start` (or zero) to `end`, or on a `state` that it updates in place."""

    @tile.kernel(levels, **operands)
    def tokens_forward(*, out: Tile, state: Tile | None = None, **given: Any) -> None:
        start, end = given.get("start", state), given.get("end", state)

        @tile.pipelined(_token(given), out, carry=_state(start))
        def last(token: Token, out: Tile, state: jax.Array) -> jax.Array:
            state, row = step(state, _loaded(token))
            out.store(row, D, E)
            return state

        if end:
            end.store(last, D, E)

    return tokens_forward


def tangent(levels: Levels, step: Step, operands: Mapping[str, Any]) -> Kernel:
    """The same in forward mode. A tangent has `d` before its array's name."""

    @tile.kernel(levels, **operands)
    def tokens_jvp(*, dout: Tile, dend: Tile | None = None, **given: Any) -> None:
        starts = [_state(given.get(name)) for name in ("start", "dstart")]

        @tile.pipelined(_token(given), _token(given, "d"), dout, carry=starts)
        def last(token: Token, moves: Token, dout: Tile, states: Any) -> Any:
            token = _loaded(token)
            moves = jax.tree.map(
                lambda x, move: jnp.zeros_like(x) if move is None else move, token, _loaded(moves)
            )
            (state, _), (moved, row) = jax.jvp(step, (states[0], token), (states[1], moves))
            dout.store(row, D, E)
            return [state, moved]

        if dend:
            dend.store(last[1], D, E)

    return tokens_jvp


def _token(given: Mapping[str, Tile], prefix: str = "") -> Token:
    q, k, *rest = (given.get(prefix + name) for name in Token._fields)
    return Token(q and of_own_head(q), k and of_own_head(k), *rest)


def _loaded(token: Token) -> Token:
    return jax.tree.map(lambda x: x.load(D, E).astype(jnp.float32), token)


def _state(start: Tile | None) -> Any:
    return start.load(D, E) if start else 0.0
