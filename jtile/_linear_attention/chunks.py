"""The chunked kernels, on sequences that each lie along the batch."""

from __future__ import annotations

import functools
from collections.abc import Collection
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jtile._linear_attention import launches, plans
from jtile._linear_attention.launches import Arrays, launch, typed
from jtile._reductions.launches import Launch
from jtile._targets import Target
from pallas_kernels.linear_attention import gradients, inverse, running_sums, walks
from pallas_kernels.linear_attention.axes import CHUNK, D, M
from pallas_kernels.linear_attention.tokens import EPSILON
from pallas_kernels.mapreduce import Input, Result
from pallas_kernels.space.algebra import SUM
from pallas_kernels.space.axes import Space
from pallas_kernels.space.indices import cdiv


class Chunks:
    """Making it launches what all the other kernels need: the gates, and any inverses."""

    def __init__(self, target: Target, scale: float, normalizes: bool, given: Arrays) -> None:
        self.target, self.normalizes, self.given = target, normalizes, given
        self.sizes, self.is_delta = launches.sizes_of(given), "beta" in given
        self.gates = self._gates(scale)
        self.inverse = self._inverse() if self.is_delta else None

    def _by_heads(self, dtype: Any, *rest: int) -> jax.ShapeDtypeStruct:
        sizes = self.sizes
        return jax.ShapeDtypeStruct((sizes.batch, sizes.heads, sizes.length, *rest), dtype)

    def _gates(self, scale: float) -> Arrays:
        norms = {f"{x}_norm": self._inverse_norms(self.given[x]) for x in "qk" if self.normalizes}
        names = ["before", "after", "q_scale"]
        names += ["k_scale"] * (self.is_delta and self.normalizes)
        names += ["strength"] * (self.is_delta or self.normalizes)
        return launch(
            self.target,
            functools.partial(running_sums.gates, plans.GATES, scale),
            {"g": self.given["g"], "beta": self.given.get("beta"), **norms},
            dict.fromkeys(names, self._by_heads(jnp.float32)),
        )

    def _inverse_norms(self, x: jax.Array) -> jax.Array:
        """One for each value head."""

        def squares(_: Any, __: Any, values: list[jax.Array]) -> list[jax.Array]:
            return [jnp.square(values[0].astype(jnp.float32))]

        rows = x.reshape(-1, x.shape[3])
        result = Result(("norms",), (M,), SUM, jnp.float32, lambda x: lax.rsqrt(x + EPSILON))
        sizes, inputs = Space(zip((M, D), rows.shape, strict=True)), [(rows, Input((M, D)))]
        reduction = Launch("norms", sizes, inputs, [result], {"norms": jnp.float32})
        norms = reduction.run(self.target, squares)[0].reshape(x.shape[:3])
        return jnp.repeat(norms, self.sizes.heads // self.sizes.key_heads, axis=2)

    def _inverse(self) -> jax.Array:
        return launch(
            self.target,
            functools.partial(inverse.inverses, plans.inverses(self.sizes)),
            {"k": self.given["k"], **self.gates},
            {"inverse": self._by_heads(self.given["k"].dtype, CHUNK)},
            groups=self.sizes.key_heads,
        )["inverse"]

    def walk(self, inputs: Arrays, start: jax.Array | None, wanted: Collection[str]) -> Arrays:
        """Forward, or given `dout` backward, for the outputs that are `wanted`."""
        sizes, v, reverse = self.sizes, self.given["v"], "dout" in inputs
        outputs = {name: typed(v) for name in ("out", "errors", "dv") if name in wanted}
        if "states" in wanted:
            shape = sizes.batch, cdiv(sizes.length, CHUNK), sizes.heads, sizes.dv, sizes.dk
            outputs["states"] = jax.ShapeDtypeStruct(shape, v.dtype)
        starts, ends = launches.state_operands(sizes, start, "end" in wanted)
        features = sizes.dv if start is None else start.shape[3]
        levels = plans.walk(self.target, sizes, features, reverse)
        return launch(
            self.target,
            functools.partial(walks.backward if reverse else walks.forward, levels),
            {"k": self.given["k"], "inverse": self.inverse} | inputs | self.gates | starts,
            outputs | ends,
        )

    def gains(self) -> jax.Array:
        """What each sequence multiplies its first state by: a scalar, or in the rule a matrix."""
        sizes = self.sizes
        if not self.is_delta:
            return jnp.exp(self.given["g"].astype(jnp.float32).sum(axis=1))
        shape = sizes.batch, sizes.heads, sizes.dk, sizes.dk
        identity = jnp.broadcast_to(jnp.eye(sizes.dk, dtype=jnp.float32), shape)
        return self.walk({}, identity, {"end"})["end"]

    def gradients(self, forward: Arrays, backward: Arrays) -> Arrays:
        """Those of q, k, g and any beta, from what the two walks gave."""
        given, zeros = self.given, jnp.zeros_like(self.gates["before"])
        inputs = {name: given[name] for name in ("q", "k", "dout")} | self.gates
        inputs |= {"states": forward["states"], "dstates": backward["states"], "errors": given["v"]}
        outputs = {"dq": typed(given["q"]), "dk": typed(given["k"]), "dlog": zeros}
        if self.is_delta:
            inputs |= {"errors": forward["errors"], "dv": backward["dv"]}
            outputs["dstrength"] = zeros
        kernel = functools.partial(
            gradients.gradients, plans.gradients(self.sizes), self.normalizes
        )
        results = launch(self.target, kernel, inputs, outputs, groups=self.sizes.key_heads)
        sums = {name: results.pop(name, None) for name in ("dlog", "dstrength")}
        return results | launch(
            self.target,
            functools.partial(running_sums.gradients, plans.GATES),
            {"g": given["g"], "k_scale": self.gates.get("k_scale"), **sums},
            {f"d{name}": typed(given[name]) for name in ("g", "beta") if name in given},
        )
