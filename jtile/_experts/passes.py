"""The passes of a mixture of experts on one device: forward, backward and forward mode.

Only the two branches, `gate` and `up`, are saved between passes. Their rows are in sorted order.
"""

from __future__ import annotations

import functools
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jtile import _elementwise
from jtile._elementwise import Elementwise
from jtile._experts.products import Epilogue, Products, kept_dtype
from jtile._operations import Apply
from jtile._products import routes
from jtile._targets import Target

BRANCHES = ("gate", "up")


class Passes:
    """`given` has arrays by name, with one axis of tokens. The rest are as for `Products`.

    `glu` takes both branches, and then the given arrays named `scalar0`, `scalar1` and so on.
    """

    def __init__(
        self,
        target: Target | None,
        apply: Apply,
        precision: Any,
        glu: Elementwise,
        given: Mapping[str, Any],
    ) -> None:
        self.target, self.glu, self.given = target, glu, given
        self.scalars = [name for name in given if name.startswith("scalar")]
        self.x, self.dtype = given["x"], given["x"].dtype
        self.routes = routes.sort(target, given["choices"], given["w_down"].shape[0])
        self.multiply = Products(target, apply, precision, given["choices"], self.routes)
        self.matrices = [given[f"w_{branch}"] for branch in BRANCHES]
        self.closure = [("", given[name]) for name in self.scalars]

    def _summed(self, rows: jax.Array, weights: jax.Array | None = None) -> jax.Array:
        return routes.summed(self.target, rows, self.routes.places, weights)

    def _times(self, name: str, left: jax.Array, weight: Any, dtype: Any) -> jax.Array:
        return self.multiply(name, [left], [weight], Epilogue(None, [dtype]))[0]

    def up(self, saves: bool) -> list[jax.Array]:
        """Each row's hidden features, and if it `saves` them, its two branches."""
        biased = [branch for branch in BRANCHES if f"b_{branch}" in self.given]

        def activate(gate: jax.Array, up: jax.Array, *rest: jax.Array) -> list[jax.Array]:
            branches = {"gate": gate, "up": up}
            for branch, bias in zip(biased, rest, strict=False):
                branches[branch] += bias
            hidden = self.glu(*branches.values(), *rest[len(biased) :])
            return [hidden, *branches.values()] if saves else [hidden]

        dtypes = [self.dtype, *[kept_dtype(self.dtype)] * 2 * saves]
        arguments = [*(("ei", self.given[f"b_{branch}"]) for branch in biased), *self.closure]
        epilogue = Epilogue(activate, dtypes, arguments, cost=self.glu.cost)
        return self.multiply("up", [self.x], self.matrices, epilogue)

    def forward(self, saves: bool) -> dict[str, jax.Array]:
        hidden, *branches = self.up(saves)
        rows = self._times("down", hidden, self.given["w_down"], self.dtype)
        out = self._summed(rows, self.given["weights"])
        return {"out": out, **dict(zip(BRANCHES, branches, strict=False))}

    def gradients(
        self, pullback: Elementwise, branches: Sequence[jax.Array], wanted: Mapping[str, Any]
    ) -> dict[str, jax.Array]:
        """The cotangents that are `wanted`, which gives their dtypes."""
        dout, places, found = self.given["dout"], self.routes.places, {}
        dgate, dup, weighted, *row_sums = self._pulled_back(pullback, branches, wanted)
        if "dweights" in wanted:
            found["dweights"] = jnp.where(places >= 0, row_sums.pop(0)[jnp.maximum(places, 0)], 0)
        is_routed = jnp.arange(places.size) < self.routes.sizes.sum()
        for name in (f"d{name}" for name in self.scalars if f"d{name}" in wanted):
            found[name] = jnp.where(is_routed, row_sums.pop(0), 0).sum()
        if "dw_down" in wanted:
            found["dw_down"] = self._times("dw_down", dout, weighted, wanted["dw_down"])
        dbranches = {"gate": dgate, "up": dup}
        if moving := [branch for branch in BRANCHES if f"dw_{branch}" in wanted]:
            epilogue = Epilogue(lambda *sums: sums, [wanted[f"dw_{branch}"] for branch in moving])
            each = self.multiply("dw_up", [self.x], list(map(dbranches.get, moving)), epilogue)
            found |= {f"dw_{branch}": x for branch, x in zip(moving, each, strict=True)}
        for branch in (branch for branch in BRANCHES if f"db_{branch}" in wanted):
            ones = jnp.ones((places.size, 8), self.dtype)  # TMA takes no narrower rows.
            sums = self._times("dbias", ones, dbranches[branch], wanted[f"db_{branch}"])
            found[f"db_{branch}"] = sums[:, 0]
        if "dx" in wanted:
            plain = Epilogue(None, [self.dtype])
            (rows,) = self.multiply("dx", [dgate, dup], self.matrices, plain)
            found["dx"] = self._summed(rows)
        return found

    def _pulled_back(
        self, pullback: Elementwise, branches: Sequence[jax.Array], wanted: Collection[str]
    ) -> list[jax.Array]:
        """`dout` through the second product and the activation, in one kernel.

        It gives the branches' cotangents and the weighted hidden features. Then come sums along
        each row: the cotangents of its weight and of the scalars, where those are wanted.
        """
        summed = [n for n, name in enumerate(("weights", *self.scalars)) if f"d{name}" in wanted]

        def pull(dhidden: jax.Array, weight: jax.Array, *arguments: jax.Array) -> list[jax.Array]:
            hidden = self.glu(*arguments)
            dgate, dup, *dscalars = pullback.results(weight * dhidden, *arguments)
            terms = dhidden * hidden, *dscalars
            return [dgate, dup, weight * hidden, *(terms[n] for n in summed)]

        wide = jnp.promote_types(self.dtype, jnp.float32)
        weights = self.given["weights"].ravel()[self.routes.slots].astype(wide)
        epilogue = Epilogue(
            pull,
            [self.dtype] * 3 + [wide] * len(summed),
            [("r", weights), *(("ri", x) for x in branches), *self.closure],
            folded=len(summed),
            cost=pullback.cost,
            can_fuse=pullback.is_supported and not (self.target and self.target.backend == "tpu"),
        )
        return self.multiply("dhidden", [self.given["dout"]], [self.given["w_down"]], epilogue)

    def tangent(self, pullback: Elementwise, branches: Sequence[jax.Array]) -> jax.Array:
        """The change of the result, for the given arrays whose names begin with `d`."""
        given, kept = self.given, kept_dtype(self.dtype)
        arguments = [*branches, *(x for _, x in self.closure)]

        def total(product: Any, *pairs: tuple[str, str], **own: Any) -> list[jax.Array]:
            """The terms of the product rule, less those whose tangent is zero."""
            known = {**given, **own}
            return [product(known[a], known[b]) for a, b in pairs if {a, b} <= known.keys()]

        # The terms of the tangent of each of the activation's arguments: branches, then scalars.
        first = functools.partial(self._times, "up", dtype=kept)
        moves = [total(first, ("dx", f"w_{name}"), ("x", f"dw_{name}")) for name in BRANCHES]
        for branch, each in zip(BRANCHES, moves, strict=True):
            if f"db_{branch}" in given:
                each.append(self.multiply.by_row("ei", given[f"db_{branch}"]))
        moves += [[given[f"d{name}"]] if f"d{name}" in given else [] for name in self.scalars]
        # Through the activation.
        slopes = _elementwise.mapped(functools.partial(pullback.results, jnp.ones(())), arguments)
        own = {"hidden": self.glu.on_arrays(*arguments).astype(self.dtype)}
        if terms := [slope * x for slope, each in zip(slopes, moves, strict=True) for x in each]:
            own["dhidden"] = functools.reduce(jnp.add, terms).astype(self.dtype)
        # Through the second product, and the weighted sum.
        second = functools.partial(self._times, "down", dtype=kept)
        rows = total(second, ("dhidden", "w_down"), ("hidden", "dw_down"), **own)
        parts = [self._summed(sum(rows[1:], rows[0]), given["weights"])] if rows else []
        if "dweights" in given:
            parts.append(self._summed(second(own["hidden"], given["w_down"]), given["dweights"]))
        return sum(parts[1:], parts[0])
