"""The primitives that rearrange an array.

Each picks the layout for its result in which the least has to move, and `convert.gather` does any
moving. Broadcasts and transposes never move anything: they change only the layout.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from pallas_kernels.space import indices
from pallas_kernels.space.device import LANES_PER_WARP
from pallas_kernels.targets.hopper.layout import convert, layouts
from pallas_kernels.targets.hopper.layout.arrays import Array, Arrays, Vector, lift, made
from pallas_kernels.targets.hopper.layout.layouts import Cut, Layout

type Shape = Sequence[int]


def broadcast(arrays: Arrays, value: Any, shape: Shape, dims: Sequence[int]) -> Any:
    """`dims` are the places in `shape` of the value's dimensions."""
    if isinstance(value, Vector) and len(shape) > 1:
        alone = [value.extent if dim in dims else 1 for dim in range(len(shape))]
        value = value.laid(arrays.threads.natural(alone)[dims[0]])
    if isinstance(value, Vector):
        return value
    own = dict(zip(dims, lift(value).layout, strict=True))
    return made(lift(value).registers, tuple(map(own.get, range(len(shape)))))


def iota(arrays: Arrays, start: Any, extent: int) -> Any:
    if extent == 1:
        return lift(jnp.int32(start), 1)
    return Vector(extent, lambda axis: arrays.indices(start, (axis,), 0))


def reshape(arrays: Arrays, value: Any, before: Shape, after: Shape) -> Any:
    old, new = ([dim for dim, n in enumerate(shape) if n > 1] for shape in (before, after))
    if [before[dim] for dim in old] == [after[dim] for dim in new]:
        if not isinstance(value, Vector):
            array = lift(value)
            value = made(array.registers, tuple(array.layout[dim] for dim in old))
        return broadcast(arrays, value, after, new)
    array = convert.settled(arrays, value)
    if not any(array.layout):
        return lift(array.registers, len(after))
    array = arrays.broadcast(array, arrays.threads.natural(before, array.layout))
    if (layout := _regrouped(array.layout, after)) is not None:
        return Array(array.registers, layout)
    layout = arrays.threads.natural(after)
    return convert.gather(
        arrays, array, layout, lambda *at: indices.unravel(indices.ravel(at, after), before)
    )


def _regrouped(layout: Layout, shape: Shape) -> Layout | None:
    """The layout in which the same registers are an array of `shape`, if there is one."""
    digits: list[int | Cut] = []  # Of the row-major index, from the highest.
    for axis in filter(None, layout):
        if axis.padded > axis.extent:
            return None
        for digit in reversed(axis.digits):
            if isinstance(digit, int) and digits and isinstance(digits[-1], int):
                digits[-1] *= digit
            else:
                digits.append(digit)
    axes = []
    for extent in reversed(shape):
        cuts, reach = [], 1
        while reach < extent:
            digit = digits.pop()
            count = digit if isinstance(digit, int) else digit.count
            taken = min(count, extent // reach)
            if extent % (reach * taken) or count % taken:
                return None
            low, high = (taken, count // taken) if isinstance(digit, int) else digit.split(taken)
            digits += [high] * (taken < count)
            cuts += [dataclasses.replace(low, stride=reach)] if isinstance(low, Cut) else []
            reach *= taken
        axes.append(layouts.along(extent, cuts))
    return tuple(reversed(axes))


def _moved(
    arrays: Arrays, array: Array, layout: Layout, dim: int, index: Callable[[Any], Any]
) -> Array:
    """A gather along one dimension. Along any on which the cells are equal, they stay so."""
    own = tuple(to if axis else None for axis, to in zip(array.layout, layout, strict=True))
    return convert.gather(
        arrays, array, own, lambda *at: (*at[:dim], index(at[dim]), *at[dim + 1 :])
    )


def _resized(arrays: Arrays, layout: Layout, dim: int, extent: int, cuts: Sequence[Cut]) -> Layout:
    return arrays.threads.frugal(layouts.replaced(layout, dim, layouts.along(extent, cuts)))


def sliced(arrays: Arrays, array: Array, dim: int, places: range) -> Array:
    """`places` may have any step, and run backwards."""
    axis, step = array.layout[dim], abs(places.step)
    if axis is None or places == range(axis.extent):
        return array
    cuts = axis.cuts
    if all(cut.stride % step == 0 for cut in cuts):  # Then each thread keeps some of its own.
        cuts = [dataclasses.replace(cut, stride=cut.stride // step) for cut in cuts]
    layout = _resized(arrays, array.layout, dim, len(places), cuts)
    return _moved(arrays, array, layout, dim, lambda at: places.start + at * places.step)


def dynamic_slice(arrays: Arrays, array: Array, starts: Sequence[Any], shape: Shape) -> Any:
    """The starts are inside the array. Those that are Python integers are zero."""
    if all(isinstance(x, int) or not axis for x, axis in zip(starts, array.layout, strict=True)):
        return array
    pairs = zip(array.layout, shape, strict=True)
    layout = tuple(axis and layouts.along(extent, axis.cuts) for axis, extent in pairs)
    return convert.gather(arrays, array, layout, lambda *at: at, list(map(jnp.int32, starts)))


def updated(
    arrays: Arrays, array: Array, shape: Shape, update: Array, extents: Shape, starts: Sequence[Any]
) -> Array:
    """An array of `shape`, with the `extents` from `starts` replaced. Starts are as above."""
    parts = [dim for dim, extent in enumerate(extents) if extent < shape[dim]]
    kept = tuple(None if dim in parts else axis for dim, axis in enumerate(update.layout))
    layout = arrays.threads.joined([array.layout, kept])
    varies = [n if dim in parts else 1 for dim, n in enumerate(shape)]
    layout = arrays.threads.natural(varies, layout)
    if any(update.layout[dim] for dim in parts):
        update = convert.gather(
            arrays, update, layout, lambda *at: at, [-jnp.int32(x) for x in starts]
        )
    update = convert.convert_layout(arrays, update, layout)
    for dim in parts:
        at = arrays.map(jnp.subtract, arrays.indices(0, layout, dim), starts[dim])
        inside = arrays.map(lambda x, n=extents[dim]: (x >= 0) & (x < n), at)
        update = arrays.select(inside, update, array)
    return update


def concatenate(arrays: Arrays, parts: Sequence[Array], extents: Shape, dim: int) -> Array:
    """The parts have those `extents` along `dim`. The result is cut as the longest is."""
    order = sorted(range(len(parts)), key=lambda n: (not parts[n].layout[dim], -extents[n]))
    layout = arrays.threads.joined([parts[n].layout for n in order])
    layout = _resized(arrays, layout, dim, sum(extents), layouts.cuts_of([layout[dim]]))
    start, result = 0, None
    for part, extent in zip(parts, extents, strict=True):
        part = _moved(arrays, part, layout, dim, lambda at, by=start: at - by)
        if result is not None:
            part = _chosen(arrays, layout, dim, lambda at, by=start: at >= by, part, result)
        start, result = start + extent, part
    assert result is not None
    return result


def pad(arrays: Arrays, array: Array, value: Any, dim: int, extent: int, config: Shape) -> Array:
    """`config` is as in `lax.pad`: the cells before, after and between the array's `extent`."""
    low, high, step = config[0], config[1], config[2] + 1
    span = (extent - 1) * step + 1
    if not any(config):
        return array
    cuts = [
        dataclasses.replace(c, stride=c.stride * step) for c in layouts.cuts_of([array.layout[dim]])
    ]
    layout = _resized(arrays, array.layout, dim, low + span + high, cuts)
    shift = max(low, 0) * step  # Keeps the dividend from being negative.

    def is_own(at: Any) -> Any:
        return (at >= low) & (at < low + span) & (indices.rem(at - low + shift, step) == 0)

    moved = _moved(
        arrays,
        array,
        layout,
        dim,
        lambda at: indices.div(at - low + shift, step) - shift // step,
    )
    return _chosen(arrays, layout, dim, is_own, moved, value)


def _chosen(
    arrays: Arrays, layout: Layout, dim: int, test: Callable[[Any], Any], first: Any, second: Any
) -> Array:
    """`first` where the index along `dim` passes a test. Only where threads differ is it run."""
    machine, rank = arrays.machine, len(layout)
    layout = tuple(
        axis if dim == n or a or b else None
        for n, (axis, a, b) in enumerate(
            zip(layout, lift(first, rank).layout, lift(second, rank).layout, strict=True)
        )
    )
    both = [arrays.filled(x, layout) for x in (first, second)]
    passes = test(layouts.coordinates(layout, max(arrays.threads.count, LANES_PER_WARP))[dim])
    count, mixed = passes.shape[1], np.flatnonzero(passes.any(0) & ~passes.all(0)).tolist()
    order = np.arange(count) + count * ~passes.all(0)
    if mixed:
        at = arrays.filled(arrays.indices(0, layout, dim), layout)
        at, *either = (machine.pick([x], mixed) for x in (at, *both))
        both.append(arrays.select(test(at), *either))
        order[mixed] = 2 * count + np.arange(len(mixed))
    return Array(machine.pick(both, order.tolist()), layout)
