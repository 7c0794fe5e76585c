"""Launches of the chunked kernels, on sequences that each lie along the batch."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp

from jtile._linear_attention import gates, plans
from jtile._targets import Target
from pallas_kernels.linear_attention import gradients, inverse, walks
from pallas_kernels.linear_attention.axes import CHUNK, B, C, D, E, H, J, M, N, V
from pallas_kernels.linear_attention.gates import Gates
from pallas_kernels.space.axes import Axis
from pallas_kernels.space.indices import cdiv

type Arrays = dict[str, jax.Array]

# By an array's name, or that of the array of which it is a tangent or a gradient.
_AXES = {
    **dict.fromkeys("qk", (B, M, H, D)),
    **dict.fromkeys(("v", "out", "errors"), (B, M, V, E)),
    **dict.fromkeys(("g", "beta"), (B, M, V)),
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
    """Runs the kernel `make(operands)`, leaving out what is None.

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
    return {name: x.reshape(outputs[name].shape) for name, x in zip(outputs, results, strict=True)}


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


class Chunks:
    """Making it launches the kernels that all the others need: for the gates and the inverses."""

    def __init__(self, target: Target, scale: float, normalizes: bool, given: Arrays) -> None:
        self.target, self.normalizes, self.given = target, normalizes, given
        self.sizes = sizes = sizes_of(given)
        self.gates, self.inverse = gates.vectors(target, given, scale, normalizes), None
        if "beta" in given:
            shape = sizes.batch, sizes.heads, sizes.length, CHUNK
            self.inverse = launch(
                target,
                functools.partial(inverse.inverses, plans.inverses(sizes)),
                {"k": given["k"], **self.gates},
                {"inverse": jax.ShapeDtypeStruct(shape, given["k"].dtype)},
                groups=sizes.key_heads,
            )["inverse"]

    def walk(self, inputs: Arrays, start: jax.Array | None, wanted: Mapping[str, bool]) -> Arrays:
        """Forward, or given `dout` backward. Of the outputs named, it makes those `wanted`."""
        sizes, v, reverse = self.sizes, self.given["v"], "dout" in inputs
        features = sizes.dv if start is None else start.shape[3]
        chunks = cdiv(sizes.length, CHUNK)
        states = jax.ShapeDtypeStruct(
            (sizes.batch, chunks, sizes.heads, sizes.dv, sizes.dk), v.dtype
        )
        outputs = {
            n: states if n == "states" else typed(v) for n in wanted if wanted[n] and n != "end"
        }
        starts, ends = state_operands(sizes, start, wanted.get("end", False))
        levels = plans.walk(self.target, sizes, features, reverse)
        results = launch(
            self.target,
            functools.partial(walks.backward if reverse else walks.forward, levels),
            {"k": self.given["k"], "inverse": self.inverse} | inputs | self.gates | starts,
            outputs | ends,
        )
        return {"end" if name == "state" else name: x for name, x in results.items()}

    def gains(self) -> jax.Array:
        """What each sequence multiplies its first state by: a matrix, or without the rule a scalar."""
        sizes = self.sizes
        if self.inverse is None:
            return jnp.exp(self.given["g"].astype(jnp.float32).sum(axis=1))
        shape = sizes.batch, sizes.heads, sizes.dk, sizes.dk
        identity = jnp.broadcast_to(jnp.eye(sizes.dk, dtype=jnp.float32), shape)
        return self.walk({}, identity, {"end": True})["end"]

    def gradients(self, forward: Arrays, backward: Arrays) -> Arrays:
        """Those of q, k, g and any beta, from what the two walks gave."""
        given, is_delta = self.given, self.inverse is not None
        zeros = jnp.zeros_like(self.gates["before"])
        results = launch(
            self.target,
            functools.partial(gradients.gradients, plans.gradients(self.sizes), self.normalizes),
            {name: given[name] for name in ("q", "k", "dout")}
            | {
                "errors": forward.get("errors", given["v"]),
                "dv": backward["dv"] if is_delta else None,
            }
            | {"states": forward["states"], "dstates": backward["states"], **self.gates},
            {"dq": typed(given["q"]), "dk": typed(given["k"]), "dlog": zeros}
            | {"dstrength": zeros if is_delta else None},
            groups=self.sizes.key_heads,
        )
        results["dg"] = gates.gradient(self.target, given["g"], results.pop("dlog"))
        if is_delta:
            results["dbeta"] = (results.pop("dstrength") * self.gates.get("k_scale", 1)).mT
        return results
