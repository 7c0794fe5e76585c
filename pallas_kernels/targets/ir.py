"""A traced kernel: ordinary JAX equations, and among them the tile operations below.

A body is traced once. Each target then evaluates the equations in its own way, the Hopper target
once for each role. An operation is a pytree whose leaves are the traced values that it takes.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Literal, dataclass_transform

import jax
import jax.core
import numpy as np
from jax.extend import core, source_info_util

from pallas_kernels.space import shares
from pallas_kernels.space.algebra import Semiring
from pallas_kernels.space.axes import Axis, Space
from pallas_kernels.space.codes import Code as NumberCode
from pallas_kernels.space.indices import Index
from pallas_kernels.space.pages import Pages
from pallas_kernels.space.partition import Bounds, Partition

type Instruction = Literal["wgmma", "mma", "registers"]
type Via = Literal["straight", "pieces", "whole"]


@dataclasses.dataclass(frozen=True)
class Operand:
    """An array that a kernel takes or gives. A table has no axes, and is read by index."""

    name: str
    axes: tuple[Axis, ...] | None
    shape: tuple[int, ...]
    dtype: np.dtype
    is_output: bool = False
    is_initialised: bool = False  # An output whose unwritten cells keep a given array's values.
    # How many indices of an axis share one element, where several do.
    per: Space = dataclasses.field(default_factory=Space)
    packing: Packing | None = None
    paging: Paging | None = None

    @property
    def extents(self) -> Space:
        """The sizes of the array that it stands for."""
        if self.paging:
            return self.paging.sizes
        return (
            self.packing.sizes
            if self.packing
            else Space(zip(self.axes or (), self.shape, strict=False))
        )

    @property
    def value_dtype(self) -> np.dtype:
        return self.packing.dtype if self.packing else self.dtype

    @property
    def parts(self) -> tuple[Operand, ...]:
        """Itself, and the arrays that go with its codes."""
        scales, zeros = (self.packing.scales, self.packing.zeros) if self.packing else ((), None)
        return self, *scales, *([zeros] if zeros else [])


@dataclasses.dataclass(frozen=True)
class Paging:
    """An operand is a pool of pages of `page` elements, laid end to end along `pages.axis`."""

    pages: Pages
    table: Operand
    page: int
    sizes: Space


@dataclasses.dataclass(frozen=True)
class Packing:
    """An operand holds codes, grouped along `axis`, for `(codes - zeros) * scales` of `sizes`."""

    code: NumberCode
    axis: Axis
    sizes: Space
    dtype: np.dtype
    scales: tuple[Operand, ...]
    zeros: Operand | None


@dataclasses.dataclass(frozen=True, eq=False)
class Stage:
    """One operand's on-chip copy, for one walk or for the whole of a tile; or some values'."""

    tile: Space
    is_put: bool = False  # Whether a worker fills it from its own registers.


@dataclasses.dataclass(frozen=True, eq=False)
class Accumulator:
    """With `promotion`, tensor cores sum that many products at a time, which are then added in.

    If it is `pooled`, one of the cooperating warpgroups may multiply the stages of them all.
    """

    tile: Space
    dtype: np.dtype
    instruction: Instruction
    semiring: Semiring
    promotion: int | None = None
    pooled: bool = False

    @property
    def is_in_place(self) -> bool:
        """Whether the tensor cores add straight into it."""
        return self.instruction == "wgmma" and not self.promotion


@dataclasses.dataclass(frozen=True, eq=False)
class Code:
    """Equations from `inputs` to `outputs`."""

    inputs: tuple[core.Var, ...]
    equations: tuple[core.JaxprEqn, ...]
    outputs: tuple[Any, ...]

    @classmethod
    def of(cls, jaxpr: Any) -> Code:
        """The code of a jaxpr. Its constants become the first inputs."""
        return cls((*jaxpr.constvars, *jaxpr.invars), tuple(jaxpr.eqns), tuple(jaxpr.outvars))

    def operations(self) -> Iterator[Any]:
        """The tile operations in it at any depth, in order, with variables for leaves."""
        for equation in self.equations:
            yield from operations(equation)

    def own_operations(self) -> list[Any]:
        """Those of them that stand in it directly: in no loop's step, branch or call."""
        return [operation_of(e, e.invars) for e in self.equations if e.primitive is tile_p]

    def needed_for(self, wanted: Callable[[Any], bool]) -> Code:
        """The equations that have a `wanted` operation, and those that give them values."""
        kept, needed = [], set()
        for equation in reversed(self.equations):
            if any(map(wanted, operations(equation))) or needed.intersection(equation.outvars):
                kept.append(equation)
                needed.update(atom for atom in equation.invars if isinstance(atom, core.Var))
        return Code(self.inputs, tuple(reversed(kept)), ())


def _static(default: Any = dataclasses.MISSING) -> Any:
    return dataclasses.field(default=default, metadata={"static": True})


@dataclass_transform(frozen_default=True, field_specifiers=(_static,))
def _node[T](cls: type[T]) -> type[T]:
    return jax.tree_util.register_dataclass(dataclasses.dataclass(frozen=True, eq=False)(cls))


@_node
class Function:
    """Code, and the values that it closes over."""

    code: Code = _static()
    closure: tuple[Any, ...]


@_node
class Projection:
    """The indices along an operand's `targets` are `function` of the coordinates along `axes`.

    The function is elementwise, but for its `Lookup`s.
    """

    axes: tuple[Axis, ...] = _static()
    targets: tuple[Axis, ...] = _static()
    function: Function


@_node
class View:
    """The current tile of an operand.

    Attributes:
        operand: The array.
        tile: The tile's extents. Axes of which it has a single index are left out.
        offsets: What is added to the position that the levels give.
        bounds: Run-time ranges, inside the array. Outside them reads are zero and writes are lost.
        reads: Elementwise functions that reads go through.
        stage: The on-chip copy to read, if there is one.
        part: Where the tile starts in that copy.
        scales: Those of a packed operand's scales that reads apply.
        ahead: For a vector that a loop was given, the copy that a target may make of it.
        projection: What replaces some of the operand's axes.
        grouped: The ragged axis, if the bounds along it are just those of the current group.
        swapped: Two axes, each of which the body calls by the other's name.
    """

    operand: Operand = _static()
    tile: Space = _static()
    offsets: dict[Axis, Index]
    bounds: Bounds
    reads: tuple[Function, ...]
    stage: Stage | None = _static(default=None)
    part: Space = _static(default=Space())
    scales: tuple[Operand, ...] = _static(default=())
    ahead: Stage | None = _static(default=None)
    projection: Projection | None = None
    grouped: Axis | None = _static(default=None)
    swapped: tuple[Axis, ...] = _static(default=())

    def rename(self, axis: Axis) -> Axis:
        """The body's name for one of its axes, or the other way round."""
        return self.swapped[self.swapped[0] == axis] if axis in self.swapped else axis

    @property
    def named_tile(self) -> Space:
        return Space((self.rename(axis), extent) for axis, extent in self.tile.items())

    @property
    def axes(self) -> tuple[Axis, ...]:
        """The axes along which the levels place it."""
        own = self.operand.axes or ()
        if self.projection is None:
            return own
        direct = (axis for axis in own if axis not in self.projection.targets)
        return tuple(dict.fromkeys((*self.projection.axes, *direct)))

    @property
    def own_stage(self) -> Stage:
        """`stage`, of a view that is known to have one."""
        assert self.stage is not None
        return self.stage


@_node
class GroupRange:
    """Gives the start and stop of the current group."""


@_node
class IsOwner:
    """Gives whether this worker does what cooperating warpgroups may leave to one of them.

    That is the step's product into a pooled accumulator; or with None, the values of a `Hand`.
    """

    accumulator: Accumulator | None = _static()


@_node
class Hand:
    """Gives the owner's `values`. `key` tells it from any other such operation."""

    key: object = _static()
    values: tuple[Any, ...]


@_node
class Span:
    """Gives the start and stop of `Partition.span`."""

    axis: Axis = _static()


@_node
class Coordinates:
    """Gives the indices along `axis` of a tile of that `extent`."""

    axis: Axis = _static()
    extent: int = _static()


@_node
class Lookup:
    """Gives a table's element at a row-major index that is inside it, or at each of an array."""

    table: Operand = _static()
    index: Any

    def emit(self) -> list[jax.Array]:
        return emit(self, jax.ShapeDtypeStruct(np.shape(self.index), self.table.dtype))


@_node
class Fetch:
    """Stages a view for the rest of the tile."""

    view: View


@_node
class Put:
    """Fills a view's stage with `value`: an array, or another stage, which is cast."""

    view: View
    value: Any


@_node
class Listing:
    """A walk takes `count` steps along `axis`, and step n visits the tile `function(n)`."""

    axis: Axis = _static()
    count: Index
    function: Function


@_node
class Loop:
    """Runs `step` on `carry` at each step of a walk that touches `bounds`, fetching `staged`."""

    walk: int = _static()
    bounds: Bounds
    staged: tuple[View, ...]
    step: Function
    carry: tuple[Any, ...]
    vectors: tuple[View, ...] = ()
    listings: tuple[Listing, ...] = ()


@_node
class Load:
    """Gives a view's values."""

    view: View


@_node
class Write:
    """Sets an accumulator: to `value`, or with None to its monoid's identity."""

    accumulator: Accumulator = _static()
    value: Any


@_node
class Read:
    """Gives an accumulator's values."""

    accumulator: Accumulator = _static()


@_node
class Mma:
    """Adds a product over `axis` of `rhs`. `lhs` has the accumulator's first axis; as an array it
    is (that, `axis`).

    If `rhs` has the axis `columns` in place of the accumulator's second, each worker's part of that
    starts where its part of the accumulator does.
    """

    accumulator: Accumulator = _static()
    axis: Axis = _static()
    lhs: Any
    rhs: View
    late: bool = _static(default=False)  # Whether it may wait for the next step.
    columns: Axis | None = _static(default=None)

    def contracted(self, side: View) -> Axis:
        """One side's own name for the axis that is contracted."""
        return side.rename(self.rhs.rename(self.axis))

    @property
    def decoded(self) -> View | None:
        """The packed side, if it is decoded for the other rather than multiplied as it is."""
        views = views_read(self)
        if all(view.operand.dtype.itemsize == 1 for view in views):
            return None
        return next((view for view in views if view.operand.packing), None)

    @property
    def dtype(self) -> np.dtype:
        """What is multiplied."""
        return (self.lhs if self.decoded is self.rhs else self.rhs).operand.dtype


@_node
class Fold:
    """Folds `values`, over the axes of `frame`, into accumulators that hold one monoid's value.

    `combine` takes the scalars of two such values, and gives those of one.
    """

    accumulators: tuple[Accumulator, ...] = _static()
    frame: Space = _static()
    combine: Code = _static()
    values: tuple[Any, ...]


@_node
class Drain:
    """Writes `epilogue(*sources)`, elementwise, to `outs`, after merging partial accumulators.

    A source is a `Read`, a view that is broadcast by its axes, or an array shaped like the outs.
    Any results of the epilogue beyond the outs are given back, as arrays of that shape.
    """

    sources: tuple[Any, ...]
    epilogue: Function
    outs: tuple[View, ...]
    adds: bool = _static(default=False)  # Whether it adds to what is there, and merges nothing.
    in_turns: bool = _static(default=False)  # Whether warpgroups that add to a cell keep an order.
    via: Via | None = _static(default=None)

    @property
    def accumulators(self) -> tuple[Accumulator, ...]:
        return tuple(source.accumulator for source in self.sources if isinstance(source, Read))

    @property
    def given_back(self) -> list[np.dtype]:
        """The dtypes of the results that go to no output."""
        return [atom.aval.dtype for atom in self.epilogue.code.outputs[len(self.outs) :]]


@dataclasses.dataclass(frozen=True, eq=False)
class Program:
    """A kernel traced for one problem. `body` is the work of one warpgroup on one tile.

    `operands` include the parts of packed ones. `group_sizes` is the table of a ragged axis, and
    `queue` the one that orders the launch's tiles.
    """

    name: str
    partition: Partition
    operands: tuple[Operand, ...]
    body: Code
    group_sizes: Operand | None = None
    queue: Operand | None = None

    @property
    def inputs(self) -> tuple[Operand, ...]:
        return tuple(operand for operand in self.operands if not operand.is_output)

    @property
    def outputs(self) -> tuple[Operand, ...]:
        return tuple(operand for operand in self.operands if operand.is_output)

    @property
    def arguments(self) -> tuple[Operand, ...]:
        """The operands that a launch takes arrays for: inputs, then initialised outputs."""
        return (*self.inputs, *(out for out in self.outputs if out.is_initialised))

    @functools.cached_property
    def _operations(self) -> tuple[Any, ...]:
        return tuple(self.body.operations())

    def all[T](self, kind: type[T]) -> list[T]:
        return [operation for operation in self._operations if isinstance(operation, kind)]

    @functools.cached_property
    def reads(self) -> list[tuple[Any, View]]:
        """Each operation that takes a view's values, with that view."""
        return [(each, view) for each in self._operations for view in views_read(each)]

    def share(self, drain: Drain) -> shares.Share:
        """Who holds only partial results for a drain's outputs."""
        return shares.share(self.partition, drain.outs[0].axes)

    def updates(self, operand: Operand) -> bool:
        """Whether it is an output that is also read."""
        return operand.is_output and any(view.operand == operand for _, view in self.reads)

    @property
    def accumulators(self) -> tuple[Accumulator, ...]:
        return tuple(dict.fromkeys(write.accumulator for write in self.all(Write)))

    def merges(self, accumulators: Sequence[Accumulator]) -> dict[tuple[Accumulator, ...], Code]:
        """The accumulators in the groups that are merged together, each with its `combine`."""
        folds = {acc: fold for fold in self.all(Fold) for acc in fold.accumulators}
        groups = {}
        for acc in accumulators:
            if acc in folds:
                groups[folds[acc].accumulators] = folds[acc].combine
            else:
                groups[acc,] = on_scalars(acc.semiring.add.combine, acc.dtype, acc.dtype)
        return groups


tile_p = core.Primitive("tile_operation")
tile_p.multiple_results = True
tile_p.def_abstract_eval(lambda *_, results, **__: results)


def emit(operation: Any, *results: Any) -> list[jax.Array]:
    """Records an operation in the trace. Python integers in it stay static."""
    leaves, tree = jax.tree.flatten(operation)
    statics = tuple(leaf if type(leaf) is int else None for leaf in leaves)
    traced = (leaf for leaf in leaves if type(leaf) is not int)
    types = tuple(jax.core.ShapedArray(result.shape, result.dtype) for result in results)
    return tile_p.bind(*traced, tree=tree, statics=statics, results=types)


def put(tile: Space, dtype: np.dtype, value: Any) -> View:
    """Records a `Put` into a new stage, and gives its view."""
    operand = Operand("staged", tile.axes, tile.shape, dtype)
    view = View(operand, tile, {}, {}, (), Stage(tile, is_put=True))
    emit(Put(view, value))
    return view


def operation_of(equation: core.JaxprEqn, values: Sequence[Any]) -> Any:
    """The operation that `emit` recorded, with `values` for its traced leaves."""
    traced = iter(values)
    leaves = [next(traced) if leaf is None else leaf for leaf in equation.params["statics"]]
    return jax.tree.unflatten(equation.params["tree"], leaves)


def operations(equation: core.JaxprEqn) -> Iterator[Any]:
    """The tile operations in one equation, at any depth."""
    if equation.primitive is tile_p:
        operation = operation_of(equation, equation.invars)
        yield operation
        if isinstance(operation, Loop):
            yield from operation.step.code.operations()
    else:
        for jaxpr in core.jaxprs_in_params(equation.params):
            yield from Code.of(jaxpr).operations()


def shape_of(atom: Any) -> tuple[int, ...]:
    return atom.aval.shape


def described(equation: core.JaxprEqn) -> str:
    """An equation's function or primitive, and where the author wrote it, for messages."""
    place = source_info_util.summarize(equation.source_info).rpartition("/")[2]
    return str(equation.params.get("name", equation.primitive.name)) + f" at {place}" * bool(place)


def views_read(operation: Any) -> list[View]:
    """The views whose values an operation takes."""
    match operation:
        case Load():
            taken: Sequence[Any] = (operation.view,)
        case Put():
            taken = (operation.value,)
        case Mma():
            taken = (operation.lhs, operation.rhs)
        case Drain():
            taken = operation.sources
        case _:
            taken = ()
    return [view for view in taken if isinstance(view, View)]


def accumulators_used(operation: Any) -> tuple[Accumulator, ...]:
    if isinstance(operation, Drain | Fold):
        return operation.accumulators
    return (operation.accumulator,) if isinstance(operation, Write | Read | Mma) else ()


def trace(function: Callable[..., Any], *args: Any) -> tuple[Function, Any]:
    """Traces `function(*args)`. Also gives the shapes and dtypes of its results."""
    jaxpr, results = jax.make_jaxpr(function, return_shape=True)(*args)
    return Function(Code.of(jaxpr), tuple(jaxpr.consts)), results


def on_scalars(function: Callable[..., Any], *dtypes: Any) -> Code:
    """The code of a function that closes over nothing, on scalars of these dtypes."""
    return trace(function, *(jax.ShapeDtypeStruct((), dtype) for dtype in dtypes))[0].code
