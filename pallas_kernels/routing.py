"""Routing tokens to experts: sorting their choices, and summing each token's rows again."""

from __future__ import annotations

from typing import Any

import jax.numpy as jnp
from jax import lax

from pallas_kernels import tile
from pallas_kernels.space.algebra import SUM
from pallas_kernels.tile import Kernel, Levels, Table, Tile

# A slot is one choice of one token. Sorted by expert, the slots are the rows of the products.
CHUNK, SLOT, OTHER, ROW, TOKEN, CHOICE, FEATURE = tile.axes(
    "chunk slot other row token choice feature"
)


def sort(levels: Levels, experts: int, choices: int, is_chunked: bool) -> Kernel:
    """A stable sort: a slot's row is the number of slots in its chunk that go before it.

    `own` and `others` are the same array of experts' numbers. `offsets[chunk, expert]` makes room
    for the other chunks. Slots that name no expert go last, and their entry in `places` is -1.
    The other outputs give each row's slot and its token.
    """

    def key(choice: Any) -> Any:
        return jnp.where((choice >= 0) & (choice < experts), choice, experts)

    @tile.kernel(
        levels,
        own=(CHUNK, SLOT),
        others=(CHUNK, OTHER),
        **{"offsets": tile.TABLE} if is_chunked else {},
        places=(CHUNK, SLOT),
        slots=ROW,
        tokens=ROW,
    )
    def sort_slots(own: Tile, others: Tile, places: Tile, **given: Any) -> None:
        (chunk, _), (slot, _), length = tile.span(CHUNK), tile.span(SLOT), own.size(SLOT)
        expert, earlier = key(own.load()), places.reducer(SUM, OTHER)

        @tile.pipelined(others)
        def step(others: Tile) -> None:
            (other,) = tile.coordinates(OTHER)
            # Another slot goes first if its expert is lower, or is the same and it comes earlier.
            earlier.add(key(others.load()) < expert + (other < slot))

        row = earlier.value + (given["offsets"][chunk, expert] if is_chunked else 0)
        places.store(jnp.where(expert < experts, row, -1))
        number = chunk * length + slot
        for name, value in (("slots", number), ("tokens", lax.div(number, choices))):
            given[name].project((CHUNK, SLOT), lambda *_: {ROW: row}).store(value)

    return sort_slots


def sums(levels: Levels, choices: int, is_weighted: bool) -> Kernel:
    """`out[t] = sum(weights[t, j] * rows[places[t, j]])`, over the places that are rows."""

    @tile.kernel(
        levels,
        {} if is_weighted else {CHOICE: choices},
        places=tile.TABLE,
        rows=(ROW, FEATURE),
        **{"weights": (TOKEN, CHOICE)} if is_weighted else {},
        out=(TOKEN, FEATURE),
    )
    def sum_rows(places: Table, rows: Tile, weights: Tile | None = None, *, out: Tile) -> None:
        own = rows.project((TOKEN, CHOICE), lambda token, choice: {ROW: places[token, choice]})
        total = out.reducer(SUM, own.axes)

        @tile.pipelined(own, *[weights] if weights else [])
        def step(own: Tile, weight: Tile | None = None) -> None:
            value = own.load(*own.axes).astype(jnp.float32)
            if weight:
                value = jnp.where(own.mask(*own.axes), value * weight.load(*own.axes), 0)
            total.add(value)

        total.drain_into(out)

    return sum_rows
