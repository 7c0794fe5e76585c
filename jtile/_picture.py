"""Draws partitionings: a row for each kernel, and in it a panel for each level, outermost first."""

from __future__ import annotations

import itertools
import os
from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from pallas_kernels.space import partition as partitions
from pallas_kernels.space.level import Level, Scope
from pallas_kernels.space.partition import Digit, Position
from pallas_kernels.space.schedule import Job, Schedule

_MOST = 32  # Tiles along a side of a panel,
_SEARCHED = 2**15  # and how many of a launch's are looked through for those.
_INCHES = 4.5


def draw(
    kernels: Sequence[tuple[str, Schedule]],
    masks: Sequence[tuple[str, np.ndarray]],
    file: str | os.PathLike[str],
) -> None:
    """`masks` have the kinds of their tiles, and come first."""
    rows = [(title, schedule, _groups(schedule)) for title, schedule in kernels]
    columns, count = max([2, *(len(groups) for *_, groups in rows)]), len(masks) + len(rows)
    figure = Figure((_INCHES * columns, _INCHES * count), layout="constrained")
    strips = figure.subfigures(count, squeeze=False).ravel()
    for strip, (title, kinds) in zip(strips, masks, strict=False):
        strip.suptitle(title)
        axes = strip.add_subplot(xlabel="key tile", ylabel="query tile")
        axes.imshow(kinds, cmap="Blues", vmin=0, vmax=2)
        axes.locator_params(integer=True)
        axes.set_title("The first sequence and head: white is empty, light partial, dark full.")
    for strip, (title, schedule, groups) in zip(strips[len(masks) :], rows, strict=True):
        strip.suptitle(f"{title}; a leaf is {schedule.partition.levels.tile}")
        if not groups:
            strip.text(0.5, 0.5, "The problem is one tile.", ha="center")
        for number, digits in enumerate(groups, 1):
            _panel(strip.add_subplot(1, columns, number), schedule, digits)
    figure.savefig(file)


def _groups(schedule: Schedule) -> list[tuple[Digit, ...]]:
    """The cuts into more than one tile, by level."""
    cuts = (digit for digit in schedule.partition.digits if digit.count > 1)
    return [tuple(own) for _, own in itertools.groupby(cuts, lambda digit: digit.depth)][::-1]


def _panel(axes: Any, schedule: Schedule, digits: tuple[Digit, ...]) -> None:
    """One tile of the level above, cut along the two axes that have the most tiles."""
    level = schedule.partition.level_of(digits[0])
    shown: list[Any] = sorted(sorted(digits, key=lambda digit: -digit.count)[:2], key=digits.index)
    if len(shown) == 1:  # The leaf's first axis runs down.
        shown.insert(shown[0].axis == schedule.partition.levels.tile.axes[0], None)
    colours = np.full([min(digit.count, _MOST) if digit else 1 for digit in shown], np.nan)
    for number, position in enumerate(_positions(schedule, level, digits)):
        cell = tuple(position.get(digit, 0) for digit in shown)
        is_first = not any(position[digit] for digit in digits if digit not in shown)
        if is_first and max(cell) < _MOST:
            wave, taker = _launched(schedule, number) if level.is_launch else (number, number)
            colours[cell] = wave % 12 if level.scope else 8
            size = min(11, 110 / max(colours.shape))
            axes.text(cell[1] + 0.5, cell[0] + 0.5, taker, ha="center", va="center", size=size)
    axes.pcolormesh(colours, cmap="Set3", vmin=0, vmax=12, edgecolors="white")
    axes.invert_yaxis()
    axes.set(xticks=[], yticks=[])
    for side, digit, count in zip((axes.yaxis, axes.xaxis), shown, colours.shape, strict=True):
        if digit:
            ticks = np.arange(0, count + 1, max(1, count // 4))
            side.set_ticks(ticks, ticks * digit.stride)
            cropped = f" (the first {count})" * (count < digit.count)
            side.set_label_text(f"{digit.axis}: {digit.count} tiles, {digit.stride} apart{cropped}")
    numbers = "steps" if level.scope is Scope.WALK else "workers"
    numbers = "places in a wave; a colour for each wave" if level.is_launch else numbers
    hidden = "".join(
        f"\nat the first of {d.count} along {d.axis}" for d in digits if d not in shown
    )
    axes.set_title(f"{level.scope}: {numbers}\n{level.notes()}{hidden}", size=10)


def _launched(schedule: Schedule, tile: int) -> tuple[int, int | str]:
    """A tile's wave, and its place in that; or under stream-K, the workers that share it."""
    if not schedule.level.shared_by:
        return divmod(tile, min(schedule.resident, schedule.workers))
    wave, worker = divmod(tile, schedule.workers)
    _, first, count = (
        schedule.sharing(Job(worker, tile)) if schedule.shared_tiles else (0, worker, 1)
    )
    return wave, f"{first}-\n{first + count - 1}" if count > 1 else first


def _positions(schedule: Schedule, level: Level, digits: tuple[Digit, ...]) -> list[Position]:
    """A level's tiles in the order that they go out. A ragged axis is drawn as one group."""
    numbers = range(min(partitions.count(digits), _SEARCHED))
    return [
        schedule.position(n) if level.is_launch else partitions.place(digits, n) for n in numbers
    ]
