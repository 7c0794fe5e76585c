"""Kernels: a body, the axes of its operands, and levels."""

from __future__ import annotations

import dataclasses
import enum
import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Final

import jax
import jax.numpy as jnp
import numpy as np

from pallas_kernels.space.axes import Axis, Space, require_distinct
from pallas_kernels.space.codes import Packed
from pallas_kernels.space.groups import Groups
from pallas_kernels.space.levels import Levels
from pallas_kernels.space.pages import Pages
from pallas_kernels.space.partition import Partition, count
from pallas_kernels.targets import ir
from pallas_kernels.tile import alignment, drains, packing, paging, places, scopes, tiles, updates


class _Kind(enum.Enum):
    TABLE = "table"
    QUEUE = "queue"

    def __repr__(self) -> str:
        return f"jtile.{self.name}"


TABLE: Final = _Kind.TABLE  # In place of axes: the operand is read by index.
QUEUE: Final = _Kind.QUEUE  # A table of the launch's tiles, in the order that they should start.
type OperandAxes = Sequence[Axis] | Axis | Groups | Pages | _Kind


@dataclasses.dataclass(frozen=True)
class Kernel:
    """A body, and for each of its operands a name and its axes (None for a table).

    `groups` names the table that makes an axis ragged, and `pages` the one that makes one paged.
    `sizes` are those of axes that no operand has. `queue` names the table that orders the tiles.
    """

    name: str
    body: Callable[..., None]
    levels: Levels
    operands: tuple[tuple[str, tuple[Axis, ...] | None], ...]
    groups: tuple[str, Groups] | None = None
    pages: tuple[str, Pages] | None = None
    sizes: Space = dataclasses.field(default_factory=Space)
    queue: str | None = None

    def bind(self, inputs: Sequence[Any], outputs: Mapping[str, Any]) -> tuple[ir.Operand, ...]:
        """The operands of a call. Only the shapes and dtypes of arrays are looked at.

        Args:
            inputs: The first operands. The rest are outputs.
            outputs: For each output a dtype, a `jax.ShapeDtypeStruct`, or an array that gives its
                unwritten cells. The default is the dtype of the first input that is no table.
        """
        names = [name for name, _ in self.operands]
        if not 0 < len(inputs) < len(names) or not outputs.keys() <= set(names[len(inputs) :]):
            raise TypeError(
                f"{self.name}: got {len(inputs)} inputs and the keywords {list(outputs)} for the "
                f"operands {names}; pass inputs by position, and describe outputs by name. "
                "An array that is updated in place is an output."
            )
        given = dict(zip(names, inputs, strict=False)) | dict(outputs)
        shaped = {name: x for name, x in given.items() if not isinstance(x, np.dtype | type | str)}
        arrays = dict(zip(names, inputs, strict=False))
        pools = (
            paging.pools(self.name, self.pages, dict(self.operands), arrays) if self.pages else {}
        )
        shaped |= {name: _extents(pool) for name, pool in pools.items()}
        sizes = self._sizes(shaped)
        tiled = (x for x, (_, axes) in zip(inputs, self.operands, strict=False) if axes is not None)
        bound, usual = [], next(tiled, inputs[0]).dtype
        for number, (name, axes) in enumerate(self.operands):
            is_output = number >= len(inputs)
            if is_output and axes is None:
                raise TypeError(f"{self.name}: {name} is a table; pass it as an input.")
            if name in pools:
                bound.append(pools[name])
                continue
            if isinstance(shaped.get(name), Packed):
                bound.append(packing.operand(name, axes or (), shaped[name], is_output))
                continue
            if name in shaped:
                shape, dtype = shaped[name].shape, shaped[name].dtype
            elif missing := [axis for axis in axes or () if axis not in sizes]:
                raise ValueError(
                    f"{self.name}: no input has axis {missing[0]}; "
                    f"pass {name}=jax.ShapeDtypeStruct(shape, dtype)."
                )
            else:
                shape, dtype = sizes.only(axes or ()).shape, given.get(name, usual)
            initialised = (
                is_output and name in shaped and not isinstance(shaped[name], jax.ShapeDtypeStruct)
            )
            bound.append(ir.Operand(name, axes, shape, jnp.dtype(dtype), is_output, initialised))
        return tuple(bound)

    def _sizes(self, arrays: Mapping[str, Any]) -> Space:
        sizes: dict[Axis, int] = {}
        source: dict[Axis, str] = {}
        for name, axes in self.operands:
            axes = (self.groups[1].by,) if self.groups and name == self.groups[0] else axes
            if self.pages and name == self.pages[0]:
                axes = (self.pages[1].by, Axis(f"{name} entries"))
            if name in arrays and axes is None and isinstance(arrays[name], Packed):
                raise TypeError(f"{self.name}: {name} is a table; pass it unquantised.")
            if name not in arrays or axes is None:
                continue
            shape = arrays[name].shape
            if len(shape) != len(axes):
                raise ValueError(f"{self.name}: {name} has shape {shape}; its axes are {axes}.")
            for axis, size in zip(axes, shape, strict=True):
                other = source.setdefault(axis, name)
                if sizes.setdefault(axis, size) != size:
                    raise ValueError(
                        f"{self.name}: {other} has shape {arrays[other].shape} and {name} has "
                        f"shape {shape}; their sizes along {axis}, {sizes[axis]} and {size}, "
                        "must be equal."
                    )
        if stated := [axis for axis, size in self.sizes.items() if sizes.get(axis, size) != size]:
            raise ValueError(
                f"{self.name}: {source[stated[0]]} gives {stated[0]} its size; do not state one."
            )
        return Space({**sizes, **self.sizes})

    # Remembered, so that a body sees the variables that it closes over as they were at its call.
    @functools.lru_cache(maxsize=256)  # noqa: B019
    def trace(self, operands: tuple[ir.Operand, ...]) -> ir.Program:
        """Traces the body for bound operands, none of which is empty."""
        for operand in operands:
            if 0 in operand.shape or operand.dtype.itemsize > 4 or operand.dtype == bool:
                raise ValueError(
                    f"{self.name}: {operand.name} is {operand.dtype}{list(operand.shape)}; "
                    "a kernel takes non-empty arrays of numbers of at most 32 bits."
                )
        arrays = {operand.name: _extents(operand) for operand in operands}
        table, groups = self.groups or (None, None)
        sizes = next((operand for operand in operands if operand.name == table), None)
        if sizes and sizes.dtype != np.int32:
            raise TypeError(f"{self.name}: {table} is {sizes.dtype}; give group sizes as int32.")
        partition = Partition(self.levels, self._sizes(arrays), groups)

        def body() -> None:
            bounds = {groups.axis: places.group_range()} if groups else {}
            top = scopes.Scope(partition, group=groups and bounds[groups.axis])
            with scopes.entered(top) as scope:
                windows = {o.name: tiles.window(o, scope, bounds) for o in operands}
                if self.body(**windows) is not None:
                    raise TypeError(
                        f"{self.name}: the body returned a value; "
                        "write results with store() or drain_into()."
                    )

        with jax.enable_x64(False):
            traced, _ = ir.trace(body)
        if traced.closure:
            shapes = [jnp.shape(value) for value in traced.closure]
            raise ValueError(
                f"{self.name}: the body closes over arrays of shapes {shapes}; "
                "pass them as operands."
            )
        parts = tuple(part for operand in operands for part in operand.parts)
        queue = next((operand for operand in operands if operand.name == self.queue), None)
        program = ir.Program(self.name, partition, parts, traced.code, sizes, queue)
        _check_queue(program)
        written = {out.operand for drain in program.all(ir.Drain) for out in drain.outs}
        if unwritten := [out.name for out in operands if out.is_output and out not in written]:
            raise ValueError(
                f"{self.name}: the body never writes {unwritten[0]}; "
                "write it, or pass it as an input."
            )
        drains.check_merges(program)
        updates.check(program)
        alignment.check(program)
        return program


def _check_queue(program: ir.Program) -> None:
    if (queue := program.queue) is None:
        return
    partition = program.partition
    is_split = any(digit.stated for digit in partition.launch_digits)
    is_shared = any(level.shared_by for level in partition.levels._levels)
    if is_split or is_shared or partition.groups or partition.is_by_threads:
        raise ValueError(
            f"{program.name}: {queue.name} is a queue of whole tiles for warpgroups; drop any "
            "split across blocks, shared_by, ragged axis, lanes and warps."
        )
    if (queue.dtype, queue.shape) != (np.int32, (tiles := count(partition.launch_digits),)):
        raise ValueError(
            f"{program.name}: {queue.name} is {queue.dtype}{list(queue.shape)}; give the number "
            f"of each of the launch's tiles once, as int32[{tiles}]."
        )


def _extents(operand: ir.Operand) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(
        operand.extents.shape if operand.axes else operand.shape, operand.dtype
    )


def _sole[T](kind: type[T], operands: Mapping[str, OperandAxes]) -> tuple[str, T] | None:
    found = [(name, axes) for name, axes in operands.items() if isinstance(axes, kind)]
    if len(found) > 1:
        what = "queues" if kind is _Kind else kind.__name__
        raise ValueError(
            f"kernel: {found[0][0]} and {found[1][0]} are both {what}, and a kernel takes "
            "at most one; drop the others."
        )
    return found[0] if found else None


def kernel(
    levels: Levels, sizes: Mapping[Axis, int] | None = None, /, **operands: OperandAxes
) -> Callable[[Callable[..., None]], Kernel]:
    """Makes a kernel of a body whose parameters are the named operands, inputs first."""
    if not isinstance(levels, Levels):
        raise TypeError(
            f"kernel: got {levels!r} for the levels; start from jtile.Levels.leaf(...)."
        )
    require_distinct("kernel", sizes or ())
    if any(not isinstance(size, int) or size < 1 for size in (sizes or {}).values()):
        raise ValueError(f"kernel: the sizes are {sizes}; give each axis a positive integer.")
    declared = {}
    groups, pages = _sole(Groups, operands), _sole(Pages, operands)
    queue = _sole(_Kind, {name: axes for name, axes in operands.items() if axes is QUEUE})
    for name, axes in operands.items():
        if isinstance(axes, Groups | Pages | _Kind):
            declared[name] = None
        elif not isinstance(axes, Axis | Sequence):
            raise TypeError(
                f"kernel: {name} is {axes!r}; give its axes, jtile.TABLE, jtile.Groups(...) or "
                "jtile.Pages(...)."
            )
        else:
            declared[name] = (axes,) if isinstance(axes, Axis) else tuple(axes)
            require_distinct(f"kernel: {name}", declared[name])

    def decorate(body: Callable[..., None]) -> Kernel:
        signature = inspect.signature(body)
        try:
            signature.bind(**declared)
        except TypeError as error:
            raise TypeError(
                f"kernel: the body takes {signature} but the operands are {list(declared)} "
                f"({error}); declare the axes of each parameter."
            ) from None
        order = [name for name in signature.parameters if name in declared]
        order = order if len(order) == len(declared) else list(declared)
        name = getattr(body, "__name__", "kernel")
        operands = tuple((each, declared[each]) for each in order)
        return Kernel(
            name, body, levels, operands, groups, pages, Space(sizes or ()), queue and queue[0]
        )

    return decorate
