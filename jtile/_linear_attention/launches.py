"""Launches a kernel on named arrays."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp

from jtile._linear_attention import plans
from jtile._targets import Target
from pallas_kernels.linear_attention.axes import B, C, D, E, H, J, M, N, V
from pallas_kernels.linear_attention.gates import Gates
from pallas_kernels.space.axes import Axis

type Arrays = dict[str, jax.Array]

# By an array's name, or that of the array of which it is a tangent or a gradient.
_AXES = {
    **dict.fromkeys("qk", (B, M, H, D)),
    **dict.fromkeys(("v", "out", "errors"), (B, M, V, E)),
    **dict.fromkeys(("g", "beta", "q_norm", "k_norm"), (B, M, V)),
    **dict.fromkeys((*Gates._fields, "log"), (B, V, M)),
    **dict.fromkeys(("start", "end", "state"), (B, V, D, E)),
    "inverse": (B, V, M, N),
    "states": (B, C, V, E, D),
}


def launch(
    target: Target,
    make: Any,
    inputs: Mapping[str, Any],
    outputs: Mapping[str, Any],
    groups: int = 0,
) -> Arrays:
    """Runs the kernel `make(operands)`, leaving out what is None. A `state` is given as `end`.

    With `groups`, value heads are split into so many groups, and `states` lose their batch axis.
    """
    inputs = {name: x for name, x in inputs.items() if x is not None}
    outputs = {name: x for name, x in outputs.items() if x is not None}
    operands: dict[str, tuple[Axis, ...]] = {}
    shaped = {}
    for name, x in (inputs | outputs).items():
        axes, shape = _AXES[name.removeprefix("d")], x.shape
        if groups and C in axes:
            axes, shape = axes[1:], (shape[0] * shape[1], *shape[2:])
        if groups and V in axes:
            at = axes.index(V)
            axes = (*axes[:at], H, J, *axes[at + 1 :])
            shape = (*shape[:at], groups, shape[at] // groups, *shape[at + 1 :])
        operands[name], shaped[name] = axes, _reshaped(x, shape)
    results = target.launch(
        make(operands),
        [shaped[name] for name in inputs],
        **{name: shaped[name] for name in outputs},
    )
    pairs = zip(outputs, results, strict=True)
    return {"end" if name == "state" else name: x.reshape(outputs[name].shape) for name, x in pairs}


def _reshaped(x: Any, shape: tuple[int, ...]) -> Any:
    return x.update(shape=shape) if isinstance(x, jax.ShapeDtypeStruct) else x.reshape(shape)


def typed(x: Any) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(x.shape, x.dtype)


def sizes_of(given: Mapping[str, Any]) -> plans.Sizes:
    (batch, length, key_heads, dk), (heads, dv) = given["k"].shape, given["v"].shape[2:]
    return plans.Sizes(batch, length, key_heads, heads, dk, dv)


def state_operands(sizes: plans.Sizes, start: jax.Array | None, wants_end: bool) -> Any:
    """A kernel's inputs and outputs for its state. One that it takes and gives stays in place."""
    if start is not None and wants_end:
        return {}, {"state": start}
    end = jax.ShapeDtypeStruct((sizes.batch, sizes.heads, sizes.dk, sizes.dv), jnp.float32)
    return {"start": start}, {"end": end if wants_end else None}
