"""Which kernels make up each pass.

Where there are too few sequences to fill the chip, each is cut into runs, which then lie along the
batch. A run takes a state `S` to `gains @ S + ends`. First walks find those two, a short kernel
joins them into each run's true first state, and the last walk starts from that.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Collection
from typing import Any

import jax
import jax.numpy as jnp

from jtile._linear_attention import launches, plans
from jtile._linear_attention.chunks import Chunks
from jtile._linear_attention.launches import Arrays, typed
from jtile._targets import Target
from pallas_kernels.linear_attention import runs, tokens
from pallas_kernels.linear_attention.axes import CHUNK
from pallas_kernels.space.indices import round_up

_STATES = ("start", "end", "dstart", "dend")


@dataclasses.dataclass
class Passes:
    """Each pass takes the names of the arrays that are `wanted`."""

    target: Target
    scale: float
    normalizes: bool
    given: Arrays

    def __post_init__(self) -> None:
        self.sizes = launches.sizes_of(self.given)
        self.runs = plans.runs(self.target, self.sizes, "beta" in self.given)

    def forward(self, wanted: Collection[str]) -> Arrays:
        given = self.given
        if self.sizes.length <= plans.FEW_TOKENS:
            starts, ends = launches.state_operands(self.sizes, given.get("start"), "end" in wanted)
            inputs = {name: x for name, x in given.items() if name != "start"} | starts
            return self._by_tokens(tokens.by_tokens, inputs, {"out": typed(given["v"])} | ends)
        q, v = self.chunks.given["q"], self.chunks.given["v"]
        start = self._starts({"v": v}, given.get("start"))
        return self._joined(self.chunks.walk({"q": q, "v": v}, start, wanted))

    def tangent(self, wanted: Collection[str]) -> Arrays:
        end = launches.state_operands(self.sizes, None, "dend" in wanted)[1]["end"]
        outputs = {"dout": typed(self.given["v"]), "dend": end}
        return self._by_tokens(tokens.tangent, self.given, outputs)

    def gradients(self, wanted: Collection[str]) -> Arrays:
        chunks, cut = self.chunks, self.chunks.given
        states = ["states"] * bool(set(wanted) - {"dv", "dstart"})
        dv, errors = ["dv"] * ("dv" in wanted or chunks.is_delta), ["errors"] * chunks.is_delta
        inputs = {"q": cut["q"], "dout": cut["dout"]}
        start = self._starts(inputs, self.given.get("dend"))
        backward = chunks.walk(inputs, start, dv + states + ["end"] * ("dstart" in wanted))
        results = {"dv": backward.get("dv"), "dstart": backward.get("end")}
        if states:
            start = self._starts({"v": cut["v"]}, self.given.get("start"))
            results |= chunks.gradients(
                chunks.walk({"v": cut["v"]}, start, states + errors), backward
            )
        return self._joined({name: x for name, x in results.items() if x is not None})

    def _by_tokens(self, make: Any, inputs: Any, outputs: Any) -> Arrays:
        step = functools.partial(tokens.advance, scale=self.scale, normalizes=self.normalizes)
        kernel = functools.partial(make, plans.tokens(self.sizes), step)
        return launches.launch(self.target, kernel, inputs, outputs)

    @functools.cached_property
    def chunks(self) -> Chunks:
        length = self.sizes.length
        padding = round_up(length, self.runs * CHUNK) - length if self.runs > 1 else 0
        if padding:
            self.target.note(f"the sequence is padded by {padding} tokens, for {self.runs} runs")

        def cut(x: jax.Array) -> jax.Array:
            x = jnp.pad(x, [(0, padding * (dim == 1)) for dim in range(x.ndim)]) if padding else x
            return x.reshape(len(x) * self.runs, -1, *x.shape[2:])

        given = {name: cut(x) for name, x in self.given.items() if name not in _STATES}
        return Chunks(self.target, self.scale, self.normalizes, given)

    def _by_runs(self, x: jax.Array) -> jax.Array:
        return x.reshape(-1, self.runs, *x.shape[1:])

    def _joined(self, results: Arrays) -> Arrays:
        def one(name: str, x: jax.Array) -> jax.Array:
            if name in _STATES:
                return self._by_runs(x)[:, -1 if name == "end" else 0]
            return x.reshape(self.sizes.batch, -1, *x.shape[2:])[:, : self.sizes.length]

        return {name: one(name, x) for name, x in results.items()}

    @functools.cached_property
    def _gains(self) -> jax.Array:
        return self._by_runs(self.chunks.gains())

    def _starts(self, inputs: Arrays, first: jax.Array | None) -> jax.Array | None:
        """The state from which each run's walk begins, given that of the `first` to be walked."""
        if self.runs == 1:
            return first
        is_delta, reverse = "beta" in self.given, "dout" in inputs
        ends = self._by_runs(self.chunks.walk(inputs, None, {"end"})["end"])
        first = jnp.zeros_like(ends[:, 0]) if first is None else first
        gains = self._gains.mT if is_delta and reverse else self._gains
        kernel = runs.joined(plans.joins(self.sizes, is_delta, reverse), is_scalar=not is_delta)
        (starts,) = self.target.launch(kernel, [first, gains, ends])
        return starts.reshape(-1, *starts.shape[2:])
