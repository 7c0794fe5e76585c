"""Attention on devices that each hold part of a sequence. The keys go round them in a ring.

At each step a device attends to the piece of keys that it holds, under options that are moved to
that piece's place. Outputs merge by their log-sum-exp. Derivatives read the merged one, so the
pieces' just add up, and the keys' gradients travel with the keys.

Under a causal mask the last device would have most of the work. So tokens are first dealt out in
stripes, token i to device `i % count`, and every piece is then about half visible.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jtile._attention import reference
from jtile._attention.arguments import Collector
from pallas_kernels.attention import masks, scores
from pallas_kernels.attention.axes import M
from pallas_kernels.attention.options import Operand, Options, Places
from pallas_kernels.space.indices import cdiv

type Arrays = dict[str, jax.Array]


@dataclasses.dataclass(frozen=True)
class Ring:
    """One device's `given` arrays, and the results that are `wanted`.

    `letters` spell each array's axes, as in `operations`: `t` runs over queries and `s` over keys.
    A bias or mask that ends in `ts`, or a block mask's `RC`, has every key for its own queries.
    The gradient or tangent of an array has `d` before its name.

    Attributes:
        attend: Runs a piece on this device, given its options, its arrays and the results' names.
        axes: The mesh axes that split the queries.
        splits_keys: Whether they split the keys too. If not, there is just one piece.
    """

    attend: Callable[[Options, Arrays, list[str]], Arrays]
    options: Options
    letters: Mapping[str, str]
    given: Arrays
    wanted: tuple[str, ...]
    axes: tuple[Any, ...]
    splits_keys: bool

    @property
    def _count(self) -> int:
        return lax.axis_size(self.axes) if self.splits_keys else 1

    @property
    def _lengths(self) -> tuple[int, int]:
        return self.given["q"].shape[1], self.given["k"].shape[1]

    @property
    def _window(self) -> masks.Window:
        windows = (mask for mask in self.options.masks if isinstance(mask, masks.Window))
        return next(windows, masks.Window(None, None))

    @property
    def _stride(self) -> int:
        """How far apart a device's tokens are: 1, or in stripes the number of devices."""
        is_causal = self._window.left is None and self._window.right is not None
        is_square = any(self.letters[name].endswith(("ts", "RC")) for name in self.given)
        divides = all(length % self._count == 0 for length in self._lengths)
        # Stripes would cut up the tiles of an array over both queries and keys.
        return self._count if is_causal and divides and not is_square else 1

    @property
    def _steps(self) -> int:
        """How many pieces each device visits. A fixed causal window reaches only a few."""
        (left, right), (t, s) = (self._window.left, self._window.right), self._lengths
        is_near = isinstance(left, int) and isinstance(right, int) and right <= 0 and t == s > 0
        return min(self._count, 1 + cdiv(max(left, 0), s)) if is_near else self._count

    def _travels(self, name: str) -> bool:
        return "s" in self.letters[name] and "t" not in self.letters[name]

    def _passed(self, arrays: Arrays, hops: int = 1) -> Arrays:
        """The arrays after those that go with the keys have moved on by so many devices."""
        pairs = [(n, (n + hops) % self._count) for n in range(self._count)]
        moving = {name: x for name, x in arrays.items() if self._travels(name)}
        return arrays | (lax.ppermute(moving, self.axes, pairs) if hops % self._count else {})

    def _striped(self, arrays: Arrays, back: bool = False) -> Arrays:
        """The arrays in stripes along their axis of tokens; or `back` in their natural order."""

        def one(x: jax.Array, dim: int) -> jax.Array:
            parts = (self._count, -1) if back else (-1, self._count)
            x, ends = x.reshape(*x.shape[:dim], *parts, *x.shape[dim + 1 :]), (dim + 1, dim)
            x = lax.all_to_all(x, self.axes, *(ends[::-1] if back else ends))
            return lax.collapse(x, dim, dim + 2)

        dims = {name: self.letters[name].replace("s", "t").find("t") for name in arrays}
        is_striped = self._stride > 1
        return {n: one(x, dims[n]) if is_striped and dims[n] >= 0 else x for n, x in arrays.items()}

    def _firsts(self, step: Any) -> tuple[Any, Any]:
        """The places in the whole sequence of a piece's first query and first key."""
        own, (t, s) = lax.axis_index(self.axes), self._lengths if self._stride == 1 else (1, 1)
        return own * t, (own - step) % self._count * s

    def _part(self, name: str, x: jax.Array, step: Any) -> jax.Array:
        """A piece's part of an array over both queries and keys, which has all the keys."""
        firsts, letters = self._firsts(step), self.letters[name]
        if letters.endswith("ts"):
            return lax.dynamic_slice_in_dim(x, firsts[1], self._lengths[1], x.ndim - 1)
        if not letters.endswith("RC"):
            return x
        shape = *x.shape[:-2], *(cdiv(length, masks.SIDE) for length in self._lengths)
        t, s = self._lengths
        if t % masks.SIDE or (self.splits_keys and s % masks.SIDE):  # Pieces cut through tiles.
            return jnp.full(shape, masks.PARTIAL, x.dtype)
        corner = *[jnp.int32(0)] * (x.ndim - 2), *(first // masks.SIDE for first in firsts)
        return lax.dynamic_slice(x, corner, shape)

    def _moved(self, add: Collector, step: Any) -> Options:
        """The options in terms of a piece's own indices. `add` gets the arrays for that."""
        (query, key), stride = self._firsts(step), self._stride

        def changed(name: str, old: Any, change: Callable[[Any], Any]) -> Any:
            value = add.arrays[old.name] if isinstance(old, Operand) else old
            return None if old is None else add.scalar(name, jnp.int32(change(value)), "b")

        def moved(option: Any) -> Any:
            if isinstance(option, masks.Window):
                left = changed("left", option.left, lambda n: (n + key - query) // stride)
                right = changed("right", option.right, lambda n: (n + query - key) // stride)
                return masks.Window(left, right)
            if isinstance(option, masks.Extent):
                first, old = query if option.axis == M else key, option.stop
                stop = changed(old.name, old, lambda n: cdiv(jnp.maximum(n, first) - first, stride))
                return dataclasses.replace(option, stop=stop)
            if not isinstance(option, masks.Function | scores.Function) and option is not dropout:
                return option
            firsts = add.scalar("first_query", query, "b"), add.scalar("first_key", key, "b")
            return dataclasses.replace(option, places=Places(stride, *firsts))

        options, dropout = self.options, self.options.dropout
        each = {name: tuple(map(moved, getattr(options, name))) for name in ("masks", "scores")}
        return dataclasses.replace(options, **each, dropout=dropout and moved(dropout))

    def _piece(self, step: Any, held: Arrays, is_first: bool = False) -> Arrays:
        """The results for the keys that are `held` at a step. Only the first piece has a sink."""
        skipped = () if is_first else ("sinks", "dsinks")
        arrays = {n: self._part(n, x, step) for n, x in held.items() if n not in skipped}
        add = Collector({"b": len(held["q"])}, arrays)
        options = self._moved(add, step)
        options = options if is_first else dataclasses.replace(options, sink=None)
        wanted = [name for name in self.wanted if name not in skipped]
        results = self.attend(options, add.arrays, wanted) if wanted else {}
        return {n: x.astype(jnp.promote_types(x.dtype, jnp.float32)) for n, x in results.items()}

    def _merged(self, first: Arrays, second: Arrays) -> Arrays:
        """Attention over both pieces. A row keeps the larger peak of those where it saw a key."""
        both, factor = (first, second), reference.row_factor(self.options, self.given)
        peak = jnp.maximum(*(jnp.where(x["lse"] > -jnp.inf, x["peak"], -jnp.inf) for x in both))
        peak = jnp.where(peak == -jnp.inf, 0, peak)
        logs = [reference.relative(x, peak, factor) for x in both]
        lse = jnp.logaddexp2(*logs)
        shares = (jnp.where(log > -jnp.inf, jnp.exp2(log - lse), 0).mT[..., None] for log in logs)
        out = sum(share * x["out"] for share, x in zip(shares, both, strict=True))
        return {"out": jnp.asarray(out), "lse": lse, "peak": peak}

    def _added(self, totals: Arrays, piece: Arrays, step: Any) -> Arrays:
        """Derivatives with a piece's added; or for a bias over all the keys, put in its place."""

        def one(name: str, x: jax.Array) -> jax.Array:
            if not self.letters[name].endswith("ts"):
                return totals[name] + x if name in totals else x
            whole = totals.get(name, jnp.zeros(self.given[name.removeprefix("d")].shape, x.dtype))
            return lax.dynamic_update_slice_in_dim(whole, x, self._firsts(step)[1], x.ndim - 1)

        return totals | {name: one(name, x) for name, x in piece.items()}

    def results(self) -> Arrays:
        """Goes round the ring. No transfer of keys depends on a kernel, so the two can overlap."""
        own, last = self._striped(self.given), self._steps - 1

        def visited(step: Any, totals: Arrays, held: Arrays) -> Arrays:
            piece = self._piece(step, own | held)
            if "out" in self.wanted:
                return self._merged(totals, piece)
            return self._added(self._passed(totals), piece, step)

        totals = self._piece(0, own, is_first=True)
        totals = totals if "out" in self.wanted else self._added({}, totals, 0)
        if last:
            held = self._passed({name: x for name, x in own.items() if self._travels(name)})
            if last > 1:
                totals, held = lax.fori_loop(
                    1, last, lambda n, x: (visited(n, *x), self._passed(x[1])), (totals, held)
                )
            totals = self._passed(visited(last, totals, held), -last)
        if self._stride > 1:  # Those with a head's features cross the mesh once more, in 16 bits.
            large = (name for name in totals if self.letters[name].endswith(("d", "e")))
            totals |= {name: totals[name].astype(self.given["q"].dtype) for name in large}
        return self._striped(totals, back=True)
