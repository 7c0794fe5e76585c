"""Lays attention's arrays over the kernels' axes, and launches those."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Mapping
from typing import Any

import jax
import jax.numpy as jnp

from jtile._attention import ranges, tilings
from jtile._attention.tilings import Needs
from jtile._targets import Target
from pallas_kernels.attention import backward, forward
from pallas_kernels.attention.logits import B, D, E, G, H, M, N, Rules
from pallas_kernels.attention.softmax import LOG2E
from pallas_kernels.space.axes import Axis, Space
from pallas_kernels.space.level import Scope
from pallas_kernels.tile import TABLE, Kernel, Levels

_AXES = {"b": (B,), "t": (M,), "s": (N,), "h": (H, G), "g": (H,), "d": (D,), "e": (E,)}
_TABLES = ("q_lengths", "kv_lengths", "scale", "left", "right", "q_live", "kv_live", "has_peaks")
_OPTIONS = ("bias", "peak", "mask", "q_segments", "kv_segments", "seeds", *_TABLES)
_SECOND_USES = {"q_again": "q", "k_again": "k", "dout_again": "dout"}
_LARGEST_TF32 = (2 - 2**-10) * 2.0**127


class Launcher:
    """`arrays` are non-empty, and `letters` spell their axes as `operations` does."""

    def __init__(
        self, target: Target, rules: Rules, arrays: Mapping[str, Any], letters: Mapping[str, str]
    ) -> None:
        self.target, self.rules = target, rules
        (b, t, heads, d), (_, s, groups, e) = arrays["q"].shape, arrays["v"].shape
        self.sizes = Space({B: b, M: t, N: s, H: groups, G: heads // groups, D: d, E: e})
        self.axes = {name: sum(map(_AXES.__getitem__, own), ()) for name, own in letters.items()}
        self.arrays = {name: x.reshape(self._shape(name)) for name, x in arrays.items()}
        self.itemsize = arrays["q"].dtype.itemsize
        self.is_plain = not (
            rules.soft_cap or rules.dropout or {"bias", "mask", "q_segments"} & arrays.keys()
        )
        self.axes |= {
            "delta": self.axes["lse"],
            "drift": self.axes["lse"],
            "moved": self.axes["out"],
        }
        self.axes |= {again: self.axes[name] for again, name in _SECOND_USES.items()}
        self.axes["dq_sums"] = (B, H, G, M, D)  # Each tile that is added is then one run of memory.
        self.arrays |= {
            again: self.arrays[name] for again, name in _SECOND_USES.items() if name in arrays
        }
        for name, axis in (("q_live", M), ("kv_live", N)):
            if "mask" in arrays and axis in self.axes["mask"]:
                self.arrays[name] = ranges.live(self.arrays["mask"], self.axes["mask"], axis)
        if "peak" in arrays and "bias" not in arrays:
            self.arrays["has_peaks"] = (arrays["peak"] != 0).any((1, 2)).astype(jnp.int32)
        if "lse" in arrays:
            self.sees_keys = self.arrays["lse"] > -jnp.inf
            self.arrays["lse"] = jnp.where(self.arrays["lse"] == -jnp.inf, 0, self.arrays["lse"])
        # Registers, in tiles of scores, for options that load or compute as much again.
        self.extra = 0.5 * bool(rules.soft_cap or rules.dropout or "q_segments" in arrays)
        self.extra += 1.5 * bool({"bias", "mask"} & arrays.keys()) + (self.itemsize == 4)

    def _shape(self, name: str) -> tuple[int, ...]:
        return self.sizes.only(self.axes[name]).shape

    @property
    def _scale(self) -> Any:
        """A number, or one for each sequence."""
        return self.arrays.get("scale", self.rules.scale)

    def _levels(self, needs: Needs) -> Levels:
        is_slanted = self.rules.right is not None and self.rules.left is None
        return tilings.levels_for(needs, self.sizes, self.itemsize, is_slanted, self.target)

    def _launch(
        self,
        kernel: Callable[..., Kernel],
        levels: Levels,
        names: Collection[str],
        outs: Mapping[str, Any],
        rows: Axis | None,
    ) -> dict[str, jax.Array]:
        """Runs a kernel on `names` and the options. `rows` are its blocks', if it skips steps."""
        inputs = {name: self.arrays[name] for name in (*names, *_OPTIONS) if name in self.arrays}
        axes: dict[str, Any] = {
            name: TABLE if name in _TABLES else self.axes[name] for name in inputs
        }
        if rows and {"mask", "q_segments"} & inputs.keys():
            walked, count = N if rows == M else M, levels._workers(Scope.WARPGROUPS)
            extents = Space({rows: levels.tile[rows] * count, walked: levels.tile[walked]})
            inputs["ranges"] = ranges.table(inputs, axes.get("mask"), extents, self.sizes)
            axes["ranges"] = TABLE
        arrays = [x.astype(jnp.int8) if x.dtype == bool else x for x in inputs.values()]
        axes |= {name: self.axes[name] for name in outs}
        types = {
            name: (jnp.zeros if name == "dq_sums" else jax.ShapeDtypeStruct)(
                self._shape(name), dtype
            )
            for name, dtype in outs.items()
        }
        results = self.target.launch(kernel(levels, self.rules, axes), arrays, **types)
        return dict(zip(outs, results, strict=True))

    def forward(self, saves: bool) -> dict[str, jax.Array]:
        levels = self._levels(Needs(M, [D], [D, E], [E], 1.5 + self.extra, most_warpgroups=3))
        residuals = dict.fromkeys(("lse", "peak"), jnp.float32)
        outs = {"out": self.arrays["q"].dtype} | (residuals if saves else {})
        if self.itemsize == 4:  # Rounding must not make a value infinite: its weight may be zero.
            v = self.arrays["v"]
            self.arrays["v"] = jnp.where(jnp.isinf(v), v, v.clip(-_LARGEST_TF32, _LARGEST_TF32))
        kernel = functools.partial(forward.forward, late=self.itemsize == 2)
        unread = dict.fromkeys(residuals, jnp.zeros(self._shape("lse"), jnp.float32))
        return unread | self._launch(kernel, levels, ("q", "k", "v", "sinks"), outs, M)

    def _sink_weights(self) -> jax.Array:
        sinks, peak = self.arrays["sinks"][None, ..., None], self.arrays["peak"]
        if "bias" not in self.arrays:
            peak *= jnp.reshape(self.rules.pending(self._scale), (-1, 1, 1, 1))
        return jnp.exp2(jnp.minimum((sinks - peak) * LOG2E - self.arrays["lse"], 0))

    def tangent(self) -> dict[str, jax.Array]:
        arrays = self.arrays
        for name in "qkv":
            arrays.setdefault(f"d{name}", jnp.zeros_like(arrays[name]))
        levels = self._levels(
            Needs(M, [D, D], [D, E, D, E], [E], 3 + self.extra + ("dbias" in arrays))
        )
        names = ("q", "k", "v", "dq", "dk", "dv", "lse", "dbias")
        outs = {"moved": jnp.float32, "drift": jnp.float32}
        moved, drift = self._launch(forward.tangent, levels, names, outs, M).values()
        if "dsinks" in arrays:
            drift += self._sink_weights() * arrays["dsinks"][None, ..., None]
        dout = moved - jnp.moveaxis(drift, 3, 1)[..., None] * arrays["out"]
        return {"dout": dout.astype(arrays["out"].dtype)}

    def gradients(self, wanted: Collection[str], deterministic: bool) -> dict[str, jax.Array]:
        arrays, dtype, results = self.arrays, self.arrays["q"].dtype, {}
        delta = jnp.moveaxis((arrays["out"].astype(jnp.float32) * arrays["dout"]).sum(4), 1, 3)
        # A query that saw no key has an output of zero, but its cotangent need not be a number.
        is_live = self.sees_keys
        if "q_lengths" in arrays:
            is_live &= ranges.below(arrays["q_lengths"], self.sizes[M])[:, None, None]
        arrays["delta"] = jnp.where(is_live, delta, 0)
        names, is_wide = ("q", "k", "v", "dout", "lse", "delta"), self.itemsize == 4
        if {"dq", "dk", "dv"} <= set(wanted) and not deterministic and self._can_fuse:
            results = self._fused(names)
        wanted = [name for name in wanted if name not in results]
        if "dq" in wanted:
            levels = self._levels(Needs(M, [D, E], [D, E] + [D] * is_wide, [D], 2 + self.extra))
            own = (*names, *["k_again"] * is_wide)
            results |= self._launch(backward.queries, levels, own, {"dq": dtype}, M)
        both = [name for name in ("dk", "dv") if name in wanted]
        fits = self.sizes[D] + self.sizes[E] <= 256 and not (is_wide and self.sizes[D] > 64)
        for outs in [both] if fits and both else [[name] for name in both]:
            sums = [{"dk": D, "dv": E}[name] for name in outs]
            again = [{"dk": "q_again", "dv": "dout_again"}[name] for name in outs] * is_wide
            needs = Needs(N, [D, E], [D, E] + sums * is_wide, sums, 2 + self.extra)
            own = (*names, *again)
            results |= self._launch(
                backward.keys, self._levels(needs), own, dict.fromkeys(outs, dtype), N
            )
        if "dbias" in wanted:
            results["dbias"] = self._bias_gradient(names)
        if "dsinks" in wanted:
            results["dsinks"] = -(self._sink_weights() * arrays["delta"]).sum((0, 3))
        return results

    @property
    def _can_fuse(self) -> bool:
        """Whether one kernel has room for all three gradients, and is the faster way to them."""
        d, e, rules = self.sizes[D], self.sizes[E], self.rules
        is_plain = self.target.backend == "hopper" and self.itemsize == 2 and self.is_plain
        # Under a window blocks drift apart, the more so the more heads they walk. With four heads,
        # causal at length 8192, one kernel measured a fifth slower than two.
        keeps_step = rules.left is rules.right is None or self.sizes[G] == 1
        has_room = 64 < d <= 128 and e <= 128 and d % 4 == 0
        return is_plain and keeps_step and has_room and min(self.sizes[M], self.sizes[N]) > 64

    def _fused(self, names: Collection[str]) -> dict[str, jax.Array]:
        dtype = self.arrays["q"].dtype
        levels = self._levels(Needs(N, [D, E], [D, E], [D, E], 2, most_stages=2, steps=(64,)))
        outs = {"dk": dtype, "dv": dtype, "dq_sums": jnp.float32}
        results = self._launch(backward.keys, levels, names, outs, N)
        self.target.note("dq is summed in float32")
        scale = jnp.reshape(self._scale, (-1, 1, 1, 1, 1))
        return results | {"dq": jnp.moveaxis(results["dq_sums"] * scale, 3, 1).astype(dtype)}

    def _bias_gradient(self, names: Collection[str]) -> jax.Array:
        own, dtype = self.axes["bias"], self.arrays["bias"].dtype
        is_flat = M not in own and N not in own
        self.axes["dbias"] = (*own, M) if is_flat else own
        levels = tilings.levels_for_bias(self.axes["dbias"], self.sizes, self.itemsize, self.target)
        outs = {"dbias": jnp.float32 if is_flat else dtype}
        (dbias,) = self._launch(backward.bias, levels, names, outs, None).values()
        return dbias.sum(-1).astype(dtype) if is_flat else dbias
