"""The passes of attention: which kernels each runs, and what XLA does round them."""

from __future__ import annotations

import dataclasses
from collections.abc import Collection, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jtile._attention import reference, tilings
from jtile._attention.launches import Launcher
from jtile._attention.tilings import Needs
from pallas_kernels.attention import backward, forward, masks, scores
from pallas_kernels.attention.axes import D, E, G, M, N
from pallas_kernels.attention.options import Options
from pallas_kernels.attention.softmax import LOG2E
from pallas_kernels.space.axes import Axis

_RESIDUALS = ("peak", "has_peaks")
_LARGEST_TF32 = (2 - 2**-10) * 2.0**127


class Passes(Launcher):
    @property
    def is_plain(self) -> bool:
        return not self.options.scores and not self.options.dropout and self.kinds is None

    @property
    def extra(self) -> float:
        """Registers, in tiles of scores, for options that load or compute as much again."""
        is_loaded = any(x.letters.endswith("ts") for x in self.options.operands)
        return 0.5 * (not self.is_plain) + is_loaded + (self.itemsize == 4)

    def _take_residuals(self) -> jax.Array:
        """Readies `lse` and `peak` for a derivative's kernels. Gives which queries saw a key."""
        lse, peak = self.arrays["lse"], self.arrays["peak"]
        self.arrays["lse"] = jnp.where(lse == -jnp.inf, 0, lse)
        self.add_table("has_peaks", (peak != 0).any((1, 2)).astype(jnp.int32))
        return lse > -jnp.inf

    def forward(self, saves: bool) -> dict[str, jax.Array]:
        if self.itemsize == 4:  # Rounding must not make a value infinite: its weight may be zero.
            v = self.arrays["v"]
            self.arrays["v"] = jnp.where(jnp.isinf(v), v, v.clip(-_LARGEST_TF32, _LARGEST_TF32))
        rows = self.type_of("lse", jnp.float32)
        zeros = dict.fromkeys(("lse", "peak"), jnp.zeros(rows.shape, rows.dtype))
        are_added = self.target.backend == "hopper" and self.sizes[E] > tilings.MAX_SUMS
        outs = {"out": self.type_of("out", self.arrays["q"].dtype)}
        outs |= (zeros if are_added else dict.fromkeys(zeros, rows)) if saves else {}
        needs = Needs(M, [D], [D, E], [E], 1.5 + self.extra, most_warpgroups=3)
        needs = dataclasses.replace(needs, sees_all=self.is_plain and not self.options.masks)
        return zeros | self.walk(forward.forward, needs, ("q", "k", "v"), outs)

    def _sink_weights(self) -> jax.Array:
        """`[b, h, t]`."""
        factor = 1.0 if self.bound.factor is None else self.bound.factor
        below = self.bound.sink - self.arrays["peak"][..., None] * factor
        return jnp.exp2(jnp.minimum(below[..., 0] * LOG2E - self.arrays["lse"], 0))

    def _moving_tables(self, names: Collection[str]) -> list[str]:
        tables = (x.name for x in self.options.operands if x.kind == "table")
        return [f"d{name}" for name in tables if f"d{name}" in names]

    def tangent(self) -> dict[str, jax.Array]:
        arrays, tables = self.arrays, self._moving_tables(self.arrays)
        self.tables |= set(tables)
        self._take_residuals()
        for name in "qkv":
            arrays.setdefault(f"d{name}", jnp.zeros_like(arrays[name]))
        needs = Needs(M, [D, D], [D, E, D, E], [E], 3 + self.extra + ("dbias" in arrays))
        names = ("q", "k", "v", "dq", "dk", "dv", "lse", *_RESIDUALS, "dbias", *tables)
        outs = {name: self.type_of(name, jnp.float32) for name in ("moved", "drift")}
        moved, drift = self.walk(forward.tangent, needs, names, outs).values()
        drift = drift.reshape(arrays["lse"].shape)
        if "dsinks" in arrays:
            drift += self._sink_weights() * arrays["dsinks"][None, :, None]
        dout = moved.reshape(arrays["out"].shape) - drift.mT[..., None] * arrays["out"]
        return {"dout": dout, "dlse": drift * LOG2E}

    def gradients(self, wanted: Collection[str], deterministic: bool) -> dict[str, jax.Array]:
        arrays, results, tables = self.arrays, {}, self._moving_tables(wanted)
        sees_keys = self._take_residuals()
        delta = (arrays["out"].astype(jnp.float32) * arrays["dout"]).sum(3).mT
        delta += (of_lse := -arrays["dlse"] * LOG2E if "dlse" in arrays else 0)
        # A query that saw no key has an output of zero, but its cotangent need not be a number.
        lengths = tuple(mask for mask in self.bound.masks if isinstance(mask, masks.Extent))
        is_live = reference.is_live(Options(1.0, masks=lengths), M, self.sizes[M])
        arrays["delta"] = jnp.where(sees_keys & is_live[:, None], delta, 0)
        names, is_wide = ("q", "k", "v", "dout", "lse", "delta", *_RESIDUALS), self.itemsize == 4
        if {"dq", "dk", "dv"} <= set(wanted) and not (deterministic or tables) and self._can_fuse:
            results = self._fused(names)
        wanted = [name for name in wanted if name not in results]
        if "dq" in wanted or tables:
            results |= self._queries((*names, *["k_again"] * is_wide), tables)
        both = [name for name in ("dk", "dv") if name in wanted]
        fits = self.sizes[D] + self.sizes[E] <= 256 and not (is_wide and self.sizes[D] > 64)
        for outs in [both] if fits and both else [[name] for name in both]:
            sums = [{"dk": D, "dv": E}[name] for name in outs]
            again = [{"dk": "q_again", "dv": "dout_again"}[name] for name in outs] * is_wide
            needs = Needs(N, [D, E], [D, E] + sums * is_wide, sums, 2 + self.extra)
            results |= self._keys(needs, (*names, *again), outs, self.kinds is not None)
        if "dbias" in wanted:
            results["dbias"] = self._bias_gradient(names)
        if "dsinks" in wanted:
            delta = jnp.where(is_live[:, None], arrays["delta"], of_lse)  # Padding has an lse too.
            results["dsinks"] = -(self._sink_weights() * delta).sum((0, 2))
        return results

    def _queries(self, names: Sequence[str], tables: Sequence[str]) -> dict[str, jax.Array]:
        staged = [D, E] + [D] * ("k_again" in names)
        needs = Needs(M, [D, E], staged, [D], 2 + self.extra + 2 * bool(tables))
        outs: dict[str, Any] = {"dq": self.type_of("dq", self.arrays["q"].dtype)}
        outs |= {name: jnp.zeros(self.arrays[name[1:]].size, jnp.float32) for name in tables}
        return self.walk(backward.queries, needs, names, outs, **{x: (Axis(x),) for x in tables})

    def _keys(
        self,
        needs: Needs,
        names: Sequence[str],
        wanted: Sequence[str],
        splits_heads: bool,
        **outs: Any,
    ) -> dict[str, jax.Array]:
        """If it `splits_heads`, each query head has gradients of its own, which XLA then sums."""
        splits_heads &= self.sizes[G] > 1
        axes = {
            name: (*self.axes(name)[:3], *[G] * splits_heads, self.axes(name)[3]) for name in wanted
        }
        dtype, needs = self.arrays["q"].dtype, dataclasses.replace(needs, splits_heads=splits_heads)
        types = {
            name: jax.ShapeDtypeStruct(self.sizes.only(axes[name]).shape, dtype) for name in axes
        }
        results = self.walk(backward.keys, needs, names, types | outs, **axes)
        if splits_heads:
            self.target.note(f"{' and '.join(wanted)}: each query head's are summed")
            results |= {name: results[name].sum(3, jnp.float32) for name in wanted}
        return results

    @property
    def _can_fuse(self) -> bool:
        """Whether one kernel has room for all three gradients."""
        d, e = self.sizes[D], self.sizes[E]
        # A tile of slopes would spill, which costs more than the second kernel.
        is_light = all(
            isinstance(x, scores.Function) and x.mod.is_shift for x in self.options.scores
        )
        is_light &= not self.options.dropout and self.kinds is None and self.itemsize == 2
        has_room = self.target.backend == "hopper" and 64 < d <= 128 and e <= 128 and d % 4 == 0
        return is_light and has_room and min(self.sizes[M], self.sizes[N]) > 64

    def _fused(self, names: Sequence[str]) -> dict[str, jax.Array]:
        # Under a window blocks drift apart, and what they add to for several heads outgrows L2.
        drifts = any(isinstance(mask, masks.Window) for mask in self.options.masks)
        needs = Needs(N, [D, E], [D, E], [D, E], 2, most_stages=2, steps=(64,))
        sums = jnp.zeros(self.type_of("dq_sums", jnp.float32).shape, jnp.float32)
        results = self._keys(needs, names, ("dk", "dv"), drifts, dq_sums=sums)
        self.target.note("dq is summed in float32")
        scale = jnp.reshape(self.bound.scale, (-1, 1, 1, 1, 1))
        return results | {"dq": jnp.moveaxis(results["dq_sums"] * scale, 3, 1)}

    def _bias_gradient(self, names: Sequence[str]) -> jax.Array:
        own, dtype = self.axes("bias"), self.arrays["bias"].dtype
        is_flat = M not in own and N not in own
        axes = (*own, M) if is_flat else own
        levels = tilings.levels_for_bias(axes, self.sizes, self.itemsize, self.target)
        out = jax.ShapeDtypeStruct(self.sizes.only(axes).shape, jnp.float32 if is_flat else dtype)
        results = self.launch(
            backward.bias, levels, names, {"dbias": out}, out_axes={"dbias": axes}
        )
        return results["dbias"].sum(-1) if is_flat else results["dbias"]
