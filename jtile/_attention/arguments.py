"""The arguments that both kinds of attention have, and how arguments become options."""

from __future__ import annotations

import dataclasses
import itertools
import math
import numbers
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from pallas_kernels.attention import masks, scores
from pallas_kernels.attention.options import Operand, Options

_FARTHEST = 2**30  # A window at least this wide has no edge.


class Fixed(NamedTuple):
    """The scale, the soft cap and the window's sides, unless they are traced."""

    scale: float
    cap: float | None
    left: int | None = None
    right: int | None = None


@dataclasses.dataclass
class Collector:
    """Gathers an operation's `arrays`, and gives the `Operand` that stands for each."""

    sizes: dict[str, int]
    arrays: dict[str, jax.Array]
    spare_letters: Iterator[str] = dataclasses.field(
        default_factory=lambda: map(chr, itertools.count(0x100))
    )

    def _add(self, x: jax.Array, operand: Operand) -> Operand:
        self.arrays[operand.name] = x
        return operand

    def scalar(self, name: str, x: Any, letters: str) -> Operand:
        x = jnp.broadcast_to(x, [self.sizes[letter] for letter in letters])
        return self._add(x, Operand(name, letters, "scalar"))

    def tile(self, name: str, x: jax.Array, letters: str) -> Operand:
        return self._add(x, Operand(name, letters, "tile"))

    def tables(self, prefix: str, arrays: Sequence[jax.Array]) -> tuple[Operand, ...]:
        def one(number: int, x: jax.Array) -> Operand:
            letters = "".join(itertools.islice(self.spare_letters, x.ndim))
            return self._add(x, Operand(f"{prefix}_table{number}", letters, "table"))

        return tuple(itertools.starmap(one, enumerate(arrays)))

    def numbers(self) -> tuple[Operand, Operand]:
        """Each sequence's and each head's. As arrays they stay right under sharding and `vmap`."""
        b, h = (jnp.arange(self.sizes[letter], dtype=jnp.int32) for letter in "bh")
        return self.scalar("batches", b, "b"), self.scalar("heads", h, "h")


def _is_side(n: Any) -> bool:
    if isinstance(n, jax.Array | np.ndarray):
        return not n.ndim and jnp.issubdtype(n.dtype, jnp.integer)
    return isinstance(n, numbers.Integral | None)


def split(
    call: str, query: Any, scale: Any, window: Any, soft_cap: Any
) -> tuple[Fixed, dict[str, jax.Array]]:
    """Checks the arguments, and gives the static ones, and the traced ones by name."""
    is_pair = isinstance(window, tuple | list) or getattr(window, "ndim", 0) == 1
    sides: Any = tuple(window) if is_pair else (window,) * 2
    if len(sides) != 2 or not all(map(_is_side, sides)):
        raise ValueError(
            f"{call}: local_window_size is {window!r}; give an integer, or a pair "
            "(left, right) of them."
        )
    if np.ndim(scale):
        raise ValueError(f"{call}: scale has shape {np.shape(scale)}; give one number.")
    if isinstance(scale, str):
        raise TypeError(f"{call}: scale is {scale!r}; give a number, or None.")
    if soft_cap is not None and not (
        isinstance(soft_cap, numbers.Real) and 0 < float(soft_cap) < math.inf
    ):
        raise ValueError(
            f"{call}: logits_soft_cap is {soft_cap!r}; give a finite positive number that is "
            "not traced, or None."
        )
    if query.ndim not in (3, 4):
        raise ValueError(f"{call}: the query has shape {query.shape}; give it three or four axes.")
    static, traced = {}, {}
    for name, n in zip(("left", "right"), sides, strict=True):
        if isinstance(n, jax.Array):
            wide = n if n.dtype.itemsize >= 4 else n.astype(jnp.int32)
            traced[name] = jnp.minimum(wide, _FARTHEST).astype(jnp.int32).clip(-_FARTHEST)
        elif n is not None and n < _FARTHEST:
            static[name] = max(int(n), -_FARTHEST)
    if isinstance(scale, jax.Array):
        traced["scale"], scale = scale, 1.0
    scale = max(query.shape[-1], 1) ** -0.5 if scale is None else scale
    cap = None if soft_cap is None else float(soft_cap)
    return Fixed(float(scale), cap, **static), traced


def options(fixed: Fixed, add: Collector, traced: Mapping[str, Any]) -> Options:
    """The options for what `split` gave. A traced scale must have been made positive."""
    scale, left, right = (
        add.scalar(name, traced[name], "b") if name in traced else getattr(fixed, name)
        for name in ("scale", "left", "right")
    )
    is_positive = "scale" in traced or fixed.scale > 0
    each = [] if is_positive else [scores.Times(fixed.scale)]
    each += [scores.Cap(fixed.cap)] if fixed.cap else []
    window = () if left is None and right is None else (masks.Window(left, right),)
    return Options(scale if is_positive else 1.0, tuple(each), window)
