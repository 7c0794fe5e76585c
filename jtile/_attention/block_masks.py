"""`block_mask`: a mask's function, with the kind of each of its tiles."""

from __future__ import annotations

import dataclasses
import functools
import math
import numbers
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jtile import _backends, _primitive
from jtile._attention import mods
from jtile._attention.reference import Indexed
from jtile._backends import Backend
from jtile._operations import Apply, Operation, Signature
from jtile._targets import Target
from pallas_kernels.attention import masks
from pallas_kernels.attention.axes import B, H, M, N
from pallas_kernels.attention.masks import COLUMN, ROW, SIDE
from pallas_kernels.space.indices import cdiv
from pallas_kernels.tile import Levels

MAX_LENGTH = 2**22  # The kinds of one head's tiles must have indices of 32 bits.


@functools.partial(
    jax.tree_util.register_dataclass, data_fields=("kinds", "tables"), meta_fields=("mod", "sizes")
)
@dataclasses.dataclass(frozen=True)
class BlockMask:
    """What `block_mask` gives.

    Attributes:
        kinds: `[b, heads, query tiles, key tiles]`, with size 1 along what the function ignores.
        tables: The arrays that the function reads.
        sizes: The batch, heads, queries and keys that it was made for.
    """

    kinds: jax.Array
    tables: tuple[jax.Array, ...]
    mod: mods.Mod
    sizes: tuple[int | None, ...]

    def __repr__(self) -> str:
        return f"block_mask(..., {', '.join(map(str, self.sizes))})"


def block_mask(
    mask_mod: Callable[..., Any],
    batch: int | None,
    heads: int | None,
    t: int,
    s: int,
    *,
    backend: Backend | None = None,
) -> BlockMask:
    """Finds which tiles a mask hides, once for all the layers that then take it as their `mask`.

    The result is a pytree. It holds the function and the arrays that it reads, and an integer for
    each 128 by 128 tile.

    Args:
        mask_mod: As in `dot_product_attention`.
        batch: The number of sequences; or None for any, if the function ignores `b`.
        heads: The number of query heads; or None for any, if it ignores `h`.
        t: The number of queries.
        s: The number of keys.
        backend: See `use_backend`.
    """
    return made("block_mask", mask_mod, (batch, heads, t, s), backend)


def made(call: str, function: Any, sizes: Sequence[Any], backend: Backend | None) -> BlockMask:
    for name, n in zip(("batch", "heads", "t", "s"), sizes, strict=True):
        is_size = isinstance(n, numbers.Integral) and 0 <= int(n) <= MAX_LENGTH
        if not (is_size or (n is None and name in ("batch", "heads"))):
            raise ValueError(
                f"{call}: {name} is {n!r}; for a mask_mod, give an integer from 0 to {MAX_LENGTH} "
                "that is neither traced nor symbolic."
            )
    (mod, tables), counts = mods.trace(call, "mask_mod", function), []
    for name, n, argument in zip(("batch", "heads"), sizes, (-4, -3), strict=False):
        if n is None and mod.uses(argument):
            raise ValueError(f"{call}: {name} is None, but mask_mod uses {name[0]}; give the size.")
        counts.append(n if mod.uses(argument) else 1)
    b, h, t, s = (n if n is None else int(n) for n in sizes)
    tables = tuple(map(lax.stop_gradient, tables))
    operation = _Classify(mod, (t, s), tuple(x.ndim for x in tables))
    kinds = _kinds(_backends.resolve(call, backend), operation, tuple(counts), *tables)
    return BlockMask(kinds, tables, mod, (b, h, t, s))


@_primitive.jit(static=3)
def _kinds(backend: Backend | None, operation: _Classify, counts: Any, *tables: Any) -> jax.Array:
    numbers = (jnp.arange(n, dtype=jnp.int32) for n in counts)
    return _primitive.apply(backend, operation, *numbers, *tables)[0]


def for_kernel(table: jax.Array) -> jax.Array:
    return jnp.atleast_1d(table.astype(jnp.int8) if table.dtype == bool else table)


def unserved_table(tables: Sequence[Any]) -> str | None:
    for x in tables:
        if x.dtype.itemsize > 4 or jnp.issubdtype(x.dtype, jnp.complexfloating):
            return f"no kernel serves {x.dtype}"
        if not all(isinstance(n, int) for n in x.shape) or math.prod(x.shape) >= 2**31:
            return "a function reads an array that is symbolic, or has 2**31 elements or more"
    return None


@dataclasses.dataclass(frozen=True)
class _Classify(Operation):
    """Takes the numbers of the sequences and of the heads, and then the function's tables."""

    mod: mods.Mod
    lengths: Any
    ranks: tuple[int, ...]

    name = "block_mask"
    dtypes = (np.dtype(np.int32),)

    def __post_init__(self) -> None:
        tables = [tuple(range(100 * n, 100 * n + rank)) for n, rank in enumerate(self.ranks, 1)]
        whole = frozenset({2, 3}).union(*tables)
        vars(self).update(signature=Signature(((0,), (1,), *tables), ((0, 1, 2, 3),), whole))

    def shapes(self, arrays: Sequence[Any]) -> list[tuple[int, ...]]:
        return [(*arrays[0].shape, *arrays[1].shape, *(cdiv(n, SIDE) for n in self.lengths))]

    def unserved(self, *arrays: Any) -> str | None:
        return unserved_table(arrays) or self.mod.unserved(is_differentiated=False)

    def reference(self, *arrays: jax.Array) -> list[jax.Array]:
        (shape,), cells = self.shapes(arrays), jnp.arange(SIDE, dtype=jnp.int32)
        if 0 in shape:
            return [jnp.zeros(shape, jnp.int32)]
        rows, columns = (jnp.arange(n, dtype=jnp.int32) for n in shape[2:])
        b, h = arrays[0].reshape(-1, 1, 1, 1, 1), arrays[1].reshape(-1, 1, 1, 1)
        sees = functools.partial(self.mod, list(map(Indexed, arrays[2:])), b, h)

        def row_of_tiles(row: jax.Array) -> jax.Array:
            place = row, columns[:, None, None], (cells[:, None], cells)
            return jnp.broadcast_to(
                masks.kind_of(sees, *place, self.lengths), (*shape[:2], shape[3])
            )

        return [jnp.moveaxis(lax.map(row_of_tiles, rows), 0, 2)]

    def run(self, target: Target, *arrays: jax.Array) -> list[jax.Array]:
        (shape,), single = self.shapes(arrays), dict.fromkeys((B, H, ROW, COLUMN), 1)
        if 0 in shape:
            return self.reference(*arrays)
        levels = Levels.leaf(single)
        if target.backend == "hopper":
            levels = Levels.leaf(single | {M: 8, N: 16}).lanes({M: 4, N: 8}).warps({M: 4})
        names = [f"table{number}" for number in range(len(self.ranks))]
        kernel = masks.classify(levels.blocks(*single), self.mod, names, self.lengths)
        kinds = jax.ShapeDtypeStruct(shape, jnp.int32)
        return target.launch(kernel, list(map(for_kernel, arrays)), kinds=kinds)

    def batch(self, apply: Apply, arrays: Sequence[jax.Array], dims: Sequence[int | None]) -> Any:
        return self.each_in_turn(apply, arrays, dims)

    def jvp(self, apply: Apply, arrays: Sequence[jax.Array], tangents: Sequence[Any]) -> Any:
        return apply(self, *arrays), [None]
