"""Attention under masks and functions of scores, beside FlexAttention, which PyTorch compiles.

All have 16384 tokens and 32/8 heads of 128. Both sides make their block masks beforehand, but
jtile takes documents as `segment_ids`, and finds their tiles in each call.
"""

from __future__ import annotations

import dataclasses
import functools
import importlib
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jtile
from benchmarks.case import Case

_T, _HEADS, _D = 16384, 32, 128
_SHAPES = tuple((1, _T, heads, _D) for heads in (_HEADS, 8, 8, _HEADS))
_TILES = np.random.default_rng(0).random((_T // 128,) * 2) < 1 / 8
_DOCUMENTS = np.searchsorted(np.sort(np.random.default_rng(0).integers(0, _T, 11)), np.arange(_T))
_SLOPES = np.float32(2.0 ** (-8 * np.arange(1, _HEADS + 1) / _HEADS))


@dataclasses.dataclass(frozen=True)
class Variant:
    """`mask` and `score` take the table first. `share` of the cells are visible, roughly."""

    name: str
    share: float
    floors: tuple[float, float]
    table: Any
    mask: Callable[..., Any]
    score: Callable[..., Any] | None = None
    options: Callable[[jax.Array], dict[str, Any]] | None = None  # jtile's, in place of `mask`.


VARIANTS = [
    Variant(
        "128 global keys, causal window of 1024",
        1152 / _T,
        (1.3, 1.5),
        _SLOPES,
        lambda _, b, h, i, j: (j <= i) & ((j < 128) | (i - j < 1024)),
    ),
    Variant(
        "a random eighth of the tiles",
        1 / 8,
        (1.25, 1.1),
        _TILES,
        lambda tiles, b, h, i, j: tiles[i // 128, j // 128],
    ),
    Variant(
        "12 causal documents",
        float((np.bincount(_DOCUMENTS) ** 2).sum() / 2 / _T**2),
        (1.6, 1.3),
        np.int32(_DOCUMENTS),
        lambda ids, b, h, i, j: (j <= i) & (ids[i] == ids[j]),
        options=lambda ids: {"is_causal": True, "segment_ids": ids[None]},
    ),
    Variant(
        "causal with ALiBi",
        1 / 2,
        (1.2, 1.1),
        _SLOPES,
        lambda _, b, h, i, j: j <= i,
        lambda slopes, x, b, h, i, j: x + slopes[h] * (j - i),
        lambda _: {"is_causal": True},
    ),
]


@functools.cache
def _flex(number: int) -> Callable[..., Any]:
    torch, variant = importlib.import_module("torch"), VARIANTS[number]
    flex = importlib.import_module("torch.nn.attention.flex_attention")
    table = torch.from_numpy(variant.table).cuda()
    sizes = None, None, _T, _T
    mask = flex.create_block_mask(lambda b, h, i, j: variant.mask(table, b, h, i, j), *sizes)
    change = variant.score
    score = change and (lambda x, b, h, i, j: change(table, x, b, h, i, j))
    attend = torch.compile(flex.flex_attention, dynamic=False)
    return functools.partial(attend, score_mod=score, block_mask=mask, enable_gqa=True)


def case(number: int, has_backward: bool) -> Case:
    variant = VARIANTS[number]

    def prepared(*arrays: jax.Array) -> Any:
        function = functools.partial(variant.mask, table := jnp.asarray(variant.table))
        return (
            table,
            None if variant.options else jtile.block_mask(function, 1, None, _T, _T),
            *arrays,
        )

    def ours(table: jax.Array, mask: Any, *arrays: jax.Array, backend: Any = None) -> Any:
        options: Any = variant.options(table) if variant.options else {"mask": mask}
        options["score_mod"] = variant.score and functools.partial(variant.score, table)
        attend = functools.partial(jtile.dot_product_attention, **options, backend=backend)
        if not has_backward:
            return attend(*arrays)
        out, pull_back = jax.vjp(attend, *arrays[:3])
        return out, *pull_back(arrays[3])

    def peer(torch: Any, *arrays: Any) -> Any:
        inputs = [x.detach().requires_grad_(has_backward) for x in arrays[:3]]
        out = _flex(number)(*(x.transpose(1, 2) for x in inputs)).transpose(1, 2)
        return list(torch.autograd.grad(out, inputs, arrays[3])) if has_backward else out

    return Case(
        "forward + backward " * has_backward + variant.name,
        _SHAPES[: 3 + has_backward],
        4 * _T * _T * _HEADS * _D * variant.share * (3.5 if has_backward else 1),
        ours,
        functools.partial(ours, backend="xla"),
        variant.floors[has_backward],
        {"torch": peer},
        tolerance=8 if has_backward else 2,
        prepare={"jtile": prepared, "xla": prepared},
        is_xla_timed=False,
    )


def building(number: int) -> Case:
    """Making a block mask, against one forward pass under it."""
    forward, variant = case(number, has_backward=False), VARIANTS[number]

    def make(table: jax.Array, *_: Any, backend: Any = None) -> jax.Array:
        function = functools.partial(variant.mask, table)
        return jtile.block_mask(function, 1, None, _T, _T, backend=backend).kinds + 1

    return dataclasses.replace(
        forward,
        name=f"block_mask of {variant.name}",
        ours=make,
        xla=functools.partial(make, backend="xla"),
        floor=1.0,
        peers={"jtile forward": lambda _, *arrays: forward.ours(*arrays)},
        prepare={"": forward.prepare["jtile"]},
    )


CASES = [case(n, both) for both in (False, True) for n in range(len(VARIANTS))] + [building(0)]
