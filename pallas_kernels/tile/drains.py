"""Drains: the one way in which values reach an output."""

from __future__ import annotations

import functools
import operator
import typing
from collections.abc import Callable, Sequence
from typing import Any, Literal, Protocol, runtime_checkable

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from pallas_kernels.space import algebra, codes, indices, shares
from pallas_kernels.space.axes import Space
from pallas_kernels.targets import ir
from pallas_kernels.tile import functions, packing, places, scopes
from pallas_kernels.tile.windows import Window

type Add = bool | Literal["in_turns"]


@runtime_checkable
class Folding(Protocol):
    """A reducer, as a destination for one of an epilogue's results."""

    @property
    def _dtype(self) -> np.dtype: ...

    def _add_like(self, value: jax.Array, out: Window) -> None: ...


def drain(
    call: str,
    sources: Sequence[Any],
    epilogue: Callable[..., Any] | None,
    destinations: Sequence[Any],
    add: Add = False,
    via: ir.Via | None = None,
) -> None:
    """Records that `epilogue(*sources)` is written to outputs, and folded into any reducers."""
    places_of = sorted(range(len(destinations)), key=lambda n: isinstance(destinations[n], Folding))
    outs = [each for each in destinations if not isinstance(each, Folding)]
    reducers = [each for each in destinations if isinstance(each, Folding)]
    if not outs:
        raise ValueError(f"{call}: there is no output; to feed only a reducer, call its add().")
    adds, known = bool(add), typing.get_args(ir.Via.__value__)
    if via not in (None, *known) or add not in (False, True, "in_turns"):
        raise ValueError(
            f"{call}: got via={via!r} and add={add!r}; via is None or one of {known}, "
            "and add is False, True or 'in_turns'."
        )
    if add == "in_turns" and via == "whole":
        raise ValueError(f"{call}: turns land a piece at a time; drop via='whole'.")
    for out in outs:
        _check_destination(call, out, outs[0], adds)
        if adds:
            _check_addend(call, out, sources, epilogue)
    frame = outs[0]._view.tile
    if reducers:
        _check_whole(call, outs[0], adds)
    owed = [getattr(source, "_scales", ()) for source in sources]
    every = [*sources, *(scale for scales in owed for scale in scales)]
    partition = outs[0]._scope.partition
    # Rows after the last group are zero, whatever their scales hold and the epilogue makes of zero.
    has_rest = partition.ragged_digit and (epilogue or any(owed)) and not adds
    if has_rest and (groups := partition.groups):
        every.append(places.span(groups.by)[0] < partition.sizes[groups.by])
    recorded, dtypes = zip(*(_source(call, source, frame) for source in every), strict=True)

    def scaled(*args: jax.Array) -> Any:
        values, scales = list(args[: len(sources)]), iter(args[len(sources) :])
        for number, own in enumerate(owed):
            if factors := [codes.factor(next(scales)) for _ in own]:
                values[number] = values[number].astype(jnp.float32) * functools.reduce(
                    operator.mul, factors
                )
        results = epilogue(*values) if epilogue else values[0]
        if isinstance(results, tuple | list) and len(results) == len(destinations):
            results = [results[n] for n in places_of]
        return jax.tree.map(lambda x: jnp.where(args[-1], x, 0), results) if has_rest else results

    gives = [np.dtype(np.float32) if out._view.operand.packing else out.dtype for out in outs]
    folded = [jax.ShapeDtypeStruct(frame.shape, reducer._dtype) for reducer in reducers]
    function = functions.trace_elementwise(call, scaled, dtypes, gives + [x.dtype for x in folded])
    views = tuple(out._view for out in outs)
    values = ir.emit(ir.Drain(recorded, function, views, adds, add == "in_turns", via), *folded)
    for reducer, value in zip(reducers, values, strict=True):
        reducer._add_like(value, outs[0])


def broadcast(call: str, value: ArrayLike, shape: tuple[int, ...]) -> jax.Array:
    try:
        return jnp.broadcast_to(value, shape)
    except ValueError:
        raise ValueError(
            f"{call}: the value has shape {jnp.shape(value)}; it must broadcast to {shape}."
        ) from None


def _check_destination(call: str, out: Window, first: Window, adds: bool) -> None:
    if not isinstance(out, Window) or not out._view.operand.is_output:
        raise ValueError(
            f"{call}: {out!r} is not an output; a kernel's outputs are the operands after those "
            "that the call passes by position."
        )
    scope, axes = out._require_placed(call), out._view.axes
    packing.check_output(call, out._view)
    if dict(out._view.tile) != dict(first._view.tile) or set(axes) != set(first._view.axes):
        raise ValueError(
            f"{call}: {first!r} and {out!r} differ in their axes; drain each alone, or to reduce "
            f"the results, give {out.name}.reducer(...) in place of {out.name}."
        )
    is_moved = not indices.is_static(*out._view.offsets.values())  # Perhaps at each step.
    for walk in () if adds or is_moved else scope.open_walks:
        if lacking := [d.axis for d in walk.digits if d.axis not in axes and d.count > 1]:
            raise ValueError(
                f"{call}: {out.name} lacks {lacking[0]}, so every step would write the same cells; "
                "write it after the loop, or pick each step's own cells with at()."
            )


def _check_whole(call: str, out: Window, adds: bool) -> None:
    share = shares.share(partition := out._scope.partition, out._view.axes)
    if adds or not share.is_local or set(share.idle) - set(partition.layout):
        raise ValueError(
            f"{call}: several workers have a part in each cell of {out.name}, so none has whole "
            f"results to give a reducer; {'drop add, and ' * adds}cut only axes that it has."
        )


def _check_addend(call: str, out: Window, sources: Sequence[Any], epilogue: Any) -> None:
    operand, partition = out._view.operand, out._scope.partition
    if not operand.is_initialised or operand.dtype not in (np.float32, np.int32):
        raise ValueError(
            f"{call}: to be added to, {out.name} must be float32 or int32 and start from "
            f"something; pass {out.name}=jnp.zeros(shape, jnp.float32)."
        )
    share = shares.share(partition, out._view.axes)
    cells = [source._cell for source in sources if hasattr(source, "_cell")]
    is_sum = not epilogue and all(cell.semiring.add == algebra.SUM for cell in cells)
    if not is_sum and (not share.is_local or set(share.idle) - set(partition.layout)):
        raise ValueError(
            f"{call}: several workers each add their part of {out.name}, which is right only for "
            "sums with no epilogue; drop add, so that the parts are merged first."
        )


def _source(call: str, source: Any, frame: Space) -> tuple[Any, np.dtype]:
    """What the operation records for a source, and its dtype."""
    if isinstance(cell := getattr(source, "_cell", None), ir.Accumulator):
        scopes.current(call, source._scope)
        if dict(cell.tile) != dict(frame):
            raise ValueError(
                f"{call}: the accumulator is [{cell.tile}] and the output is [{frame}]; "
                "they must have the same axes."
            )
        return ir.Read(cell), cell.dtype
    if isinstance(view := getattr(source, "_view", None), ir.View):
        source._require_placed(call)
        source._require_readable(call)
        if view.operand.packing or view.swapped:
            raise NotImplementedError(
                f"{call}: {source.name} is packed or renamed; load() it, and pass that."
            )
        if not view.tile.items() <= frame.items():
            raise ValueError(f"{call}: {source!r} does not broadcast to the output's [{frame}].")
        return view, source.dtype
    value = broadcast(call, source, frame.shape)
    return value, value.dtype


def check_merges(program: ir.Program) -> None:
    """Refuses a split whose partial results no drain could merge."""
    for operation in (drain for drain in program.all(ir.Drain) if not drain.adds):
        out, share = operation.outs[0].operand, program.share(operation)
        if share.is_local:
            continue
        key = operation.epilogue.code
        needed = program.body.needed_for(
            lambda op, key=key: isinstance(op, ir.Drain) and op.epilogue.code is key
        )
        touched = [read.accumulator for read in program.all(ir.Read)]
        touched += [write.accumulator for write in program.all(ir.Write) if write.value is not None]
        takes_partials = any(
            isinstance(op, ir.Loop | ir.Read) or any(view.stage for view in ir.views_read(op))
            for op in needed.operations()
        )
        if (
            not operation.accumulators
            or takes_partials
            or set(touched) & set(operation.accumulators)
        ):
            raise ValueError(
                f"{program.name}: the levels leave {out.name!r} {share}, and all that can be "
                "merged is an accumulator or a reducer that is never read or set, drained after "
                f"the loop with arguments that are not staged; fold with {out.name}.reducer(...), "
                "move the arithmetic into the epilogue of drain_into, or do not distribute an "
                f"axis that {out.name!r} lacks."
            )
