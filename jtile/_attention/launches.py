"""Launches one of attention's kernels: its operands' axes, its plan, and its schedule."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax

from jtile import _tuning_file
from jtile._attention import block_masks, reference, tilings, visits
from jtile._attention.tilings import AttentionPlan, Needs
from jtile._targets import Target
from pallas_kernels.attention import masks
from pallas_kernels.attention.axes import B, D, E, G, H, M, N
from pallas_kernels.attention.logits import extent_of
from pallas_kernels.attention.options import Operand, Options, Tiles
from pallas_kernels.space.axes import Space
from pallas_kernels.space.indices import cdiv
from pallas_kernels.tile import QUEUE, TABLE, Kernel, Levels

_AXES = {"b": (B,), "t": (M,), "s": (N,), "h": (H, G), "g": (H,), "d": (D,), "e": (E,)}
_LIKE = {"delta": "lse", "drift": "lse", "moved": "out"}  # Arrays that have another's axes.

type Maker = Callable[[Levels, Options, Mapping[str, Any]], Kernel]


class Launcher:
    """`arrays` are non-empty, and `letters` spell their axes as `operations` does.

    Attributes:
        tables: The names of the arrays that kernels read by index.
        bound: The options, bound to plain arrays.
        kinds: Those of the masks' tiles, if walks are to visit listed ones.
    """

    def __init__(
        self,
        target: Target,
        options: Options,
        arrays: Mapping[str, Any],
        letters: Mapping[str, str],
    ) -> None:
        self.target, self.options, self.arrays = target, options, dict(arrays)
        (b, t, heads, d), (_, s, groups, e) = arrays["q"].shape, arrays["v"].shape
        self.sizes = Space({B: b, M: t, N: s, H: groups, G: heads // groups, D: d, E: e})
        self.itemsize = arrays["q"].dtype.itemsize
        self.letters = {**letters, **{name: letters[other] for name, other in _LIKE.items()}}
        self.tables = {x.name for x in options.operands if x.kind != "tile" or "R" in x.letters}
        self.bound = reference.on_arrays(options, arrays)
        self._find_padding()
        self.kinds = visits.kinds(self.bound, self.sizes)
        self.has_lengths = any(isinstance(mask, masks.Extent) for mask in options.masks)

    def add_table(self, name: str, array: jax.Array, letters: str = "") -> Operand:
        self.arrays[name], self.tables = array, self.tables | {name}
        return Operand(name, letters, "scalar" if letters else "table")

    def _find_padding(self) -> None:
        """What a dense mask hides at either end of a sequence is then never read."""
        extents = []
        for mask in (mask for mask in self.bound.masks if isinstance(mask, masks.Dense)):
            for axis, other in ((M, 3), (N, 2)):
                if (seen := mask.values().any((1, other))).shape[1] > 1:
                    ends = enumerate(visits.live(seen))
                    ends = (self.add_table(f"live_{axis}{n}", x, "b") for n, x in ends)
                    extents.append(masks.Extent(axis, *ends))
        self.options = dataclasses.replace(self.options, masks=(*self.options.masks, *extents))

    def axes(self, name: str) -> Any:
        name = name.removesuffix("_again")
        if name in self.tables:
            return TABLE
        if name == "dq_sums":  # Each tile that is added is then one run of memory.
            return B, H, G, M, D
        return sum(map(_AXES.__getitem__, self.letters[name]), ())

    def type_of(self, name: str, dtype: Any) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(self.sizes.only(self.axes(name)).shape, dtype)

    def launch(
        self,
        kernel: Maker,
        levels: Levels,
        names: Sequence[str],
        outs: Mapping[str, Any],
        tiles: Tiles | None = None,
        queue: jax.Array | None = None,
        out_axes: Mapping[str, Any] | None = None,
    ) -> dict[str, jax.Array]:
        """Runs a kernel on those of `names` that there are, and on the options' operands."""
        if self.kinds is not None:
            tiles = dataclasses.replace(
                tiles or Tiles(None), kinds=self.add_table("kinds", self.kinds)
            )
        options, axes, inputs = dataclasses.replace(self.options, tiles=tiles), {}, []
        for name in (*names, *(operand.name for operand in options.operands)):
            if (x := self.arrays.get(name.removesuffix("_again"))) is not None:
                x = block_masks.for_kernel(x) if x.dtype == bool or name in self.tables else x
                axes[name] = self.axes(name)
                inputs.append(
                    x if axes[name] is TABLE else x.reshape(self.type_of(name, x.dtype).shape)
                )
        if queue is not None:
            axes["queue"], inputs = QUEUE, [*inputs, queue]
        axes |= {name: (out_axes or {}).get(name) or self.axes(name) for name in outs}
        results = self.target.launch(kernel(levels, options, axes), inputs, **outs)
        return dict(zip(outs, results, strict=True))

    def walk(
        self,
        kernel: Maker,
        needs: Needs,
        names: Sequence[str],
        outs: Mapping[str, Any],
        **axes: Any,
    ) -> dict[str, jax.Array]:
        """Runs a kernel whose blocks walk over queries or keys, by its tuned or default plan."""
        needs = dataclasses.replace(needs, is_listed=self.kinds is not None)
        kinds = " ".join(type(x).__name__ for x in self.options.scores + self.options.masks)
        problem = (
            f"attention to {' '.join(outs)}: {self.arrays['q'].dtype} over {self.sizes}, "
            f"{'causal ' * self._is_slanted}{'dropout ' * bool(self.options.dropout)}{kinds}"
        ).rstrip(", ")
        found: list[AttentionPlan] = tilings.plans(
            needs, self.sizes, self.itemsize, self.target.backend, self.target.device
        )
        tuned, plan = self.target.choose(problem, lambda *_: found)
        if tuned and tuned not in found:
            _tuning_file.warn_of_entry(problem, "does not fit")
        plan = tuned if tuned and tuned in found else plan
        levels = tilings.walk(plan, needs, self.sizes, self.itemsize, self.target.backend)
        levels, tiles, queue = self._schedule(levels, needs)
        return self.launch(kernel, levels, names, outs, tiles, queue, axes)

    @property
    def _is_slanted(self) -> bool:
        windows = (x for x in self.options.masks if isinstance(x, masks.Window))
        return any(window.left is None for window in windows)

    def _schedule(
        self, levels: Levels, needs: Needs
    ) -> tuple[Levels, Tiles | None, jax.Array | None]:
        """The whole launch's levels, any listed tiles, and a queue for walks of run-time length."""
        rows, sizes, sms, tiles = needs.rows, self.sizes, self.target.device.sms, None
        extent, lengths = extent_of(levels, rows), None
        count = cdiv(sizes[rows], extent)
        if self.kinds is not None:
            step = levels.tile[needs.walked]
            steps, numbers = visits.listed(self.kinds, needs.walked, sizes[needs.walked], step)
            tiles = Tiles(None, self.add_table("steps", steps), self.add_table("numbers", numbers))
            lengths = steps.repeat(masks.SIDE // extent, 2)[..., :count]
        elif self.has_lengths:
            lengths = visits.lengths(self.bound, rows, sizes, extent)
        blocks = Space({B: sizes[B], H: sizes[H], G: 1 if needs.walks_heads else sizes[G]})
        is_short = count * blocks[B] * blocks[H] * blocks[G] <= sms
        if lengths is None or is_short or self.target.backend != "hopper":
            levels = tilings.dealt(levels, needs, sizes, self.itemsize, self._is_slanted, sms)
            return levels, tiles, None
        return tilings.queued(levels, needs), tiles, visits.queue(lengths, blocks, sms)
