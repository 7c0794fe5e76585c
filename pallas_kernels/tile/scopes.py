"""Where in a kernel's body the trace is: at the top, or in the step of some walks."""

from __future__ import annotations

import contextlib
import contextvars
import dataclasses
from collections.abc import Iterable, Iterator
from typing import Any

from jax.extend import core

from pallas_kernels.space.axes import Axis, Space
from pallas_kernels.space.partition import Bounds, Partition, Walk


@dataclasses.dataclass(frozen=True, eq=False)
class Scope:
    partition: Partition
    walk: Walk | None = None
    outer: Scope | None = None
    bounds: Bounds = dataclasses.field(default_factory=dict)  # Of the walk.
    group: Any = None  # At the top of a kernel with a ragged axis, the current group's range.
    trace: Any = dataclasses.field(default_factory=core.get_opaque_trace_state)

    @property
    def chain(self) -> tuple[Scope, ...]:
        return (*(self.outer.chain if self.outer else ()), self)

    @property
    def open_walks(self) -> list[Walk]:
        return [scope.walk for scope in self.chain if scope.walk]

    def tile_over(self, axes: Iterable[Axis]) -> Space:
        """The tile's extents along `axes`, less those of which the levels give it one index."""
        tile, named = self.partition.tile, self.partition.levels.tile
        return tile.only(axis for axis in axes if axis not in named or tile[axis] > 1)

    def waiting(self, axes: tuple[Axis, ...]) -> list[Walk]:
        """The walks over any of `axes` that are not under way, outermost first."""
        closed = (walk for walk in self.partition.walks if walk not in self.open_walks)
        return [walk for walk in closed if set(walk.level.axes) & set(axes)]

    def require_placed(self, call: str, what: str, axes: tuple[Axis, ...]) -> None:
        """Refuses to touch `what` if it is not yet one tile."""
        if waiting := self.waiting(axes):
            axis = next(axis for axis in waiting[0].level.axes if axis in axes)
            raise ValueError(
                f"{call}: {what} spans every step of the walk over {axis}; "
                "use it in the step of jtile.pipelined."
            )

    @property
    def is_unconditional(self) -> bool:
        return self.trace == core.get_opaque_trace_state()

    def require_unconditional(self, call: str) -> None:
        if not self.is_unconditional:
            raise ValueError(
                f"{call}: stages cannot be fetched under lax.cond, a lax loop or jit; call it "
                "directly, and skip steps by bounding a window with within()."
            )

    def require_axis(self, call: str, axis: Axis) -> None:
        if not isinstance(axis, Axis) or axis not in self.partition.sizes:
            raise ValueError(
                f"{call}: {axis!r} is not an axis of this kernel; "
                f"its axes are {self.partition.sizes.axes}."
            )


_current: contextvars.ContextVar[Scope | None] = contextvars.ContextVar("scope", default=None)


@contextlib.contextmanager
def entered(scope: Scope) -> Iterator[Scope]:
    token = _current.set(scope)
    try:
        yield scope
    finally:
        _current.reset(token)


def current(call: str, made_in: Scope | None = None) -> Scope:
    """The scope of `call`, which may use something that was `made_in` a scope around it."""
    scope = _current.get()
    if scope is None:
        raise RuntimeError(f"{call}: no kernel is being traced; call it inside a @jtile.kernel.")
    if made_in is not None and made_in not in scope.chain:
        raise ValueError(
            f"{call}: this tile or accumulator belongs to a step that has ended; "
            "open it outside the loop, or pass values out through carry=."
        )
    return scope
