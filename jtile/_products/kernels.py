"""Plans a product and launches the GEMM for it."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jtile import _operands, _tuning_file
from jtile._elementwise import Elementwise
from jtile._operands import is_quantized
from jtile._operations import Signature
from jtile._products import arrangement, factors, groups, numerics, planner, problems, routes
from jtile._products.arrangement import Arrangement
from jtile._products.numerics import Numerics
from jtile._products.plans import K, M, MatmulPlan, N
from jtile._targets import Target
from pallas_kernels.gemm import gemm
from pallas_kernels.space.algebra import SUM_PROD, Semiring
from pallas_kernels.space.axes import Axis, Space
from pallas_kernels.targets import hopper
from pallas_kernels.tile import TABLE, Kernel

_ROW = Axis("row")
_LEFTS = {1: ("a",), 2: ("a", "a2")}
_NAMES = {1: ("b",), 2: ("w_gate", "w_up")}


def launch_planned(
    target: Target,
    name: str,
    problem: problems.Problem,
    given: MatmulPlan | None,
    kernel: Callable[[MatmulPlan], Kernel],
    inputs: Sequence[Any],
    outs: Mapping[str, Any],
) -> list[jax.Array]:
    """Launches the kernel for the `given` plan, or else for the tuned one, or else the default."""

    def launch(plan: MatmulPlan) -> list[jax.Array]:
        return target.launch(dataclasses.replace(kernel(plan), name=name), inputs, **outs)

    def launch_in_room(plan: MatmulPlan) -> list[jax.Array]:
        try:
            return launch(plan)
        except hopper.SharedMemoryError:  # Planners only estimate what scales and drains take.
            if plan.stages == 1:
                raise
            return launch_in_room(plan.replace(stages=plan.stages - 1))

    def cause(error: Exception) -> str:
        return str(error).removeprefix(f"{name}: ")

    if given:
        try:
            return launch(given)
        except (ValueError, NotImplementedError) as error:
            raise type(error)(
                f"{name}: the plan does not fit: {cause(error)} The plan is {given._changes}; "
                "change it, or pass plan=None to have one chosen."
            ) from None
    tuned, default = target.choose(problem, planner.candidates)
    if tuned:
        try:
            return launch_in_room(tuned)
        except (ValueError, NotImplementedError) as error:
            _tuning_file.warn_of_entry(str(problem), f"does not fit ({cause(error)})")
    return launch_in_room(default)


@dataclasses.dataclass(frozen=True)
class Product:
    """The kernel for `signature`, whose inputs are `lefts` operands, `weights`, then arguments.

    If the axis labelled `ragged` is ragged, the sizes of its groups are one more input, the last.
    Several lefts, and outputs that lack an axis of the first, are as in `gemm`.
    """

    name: str
    signature: Signature
    dtypes: tuple[np.dtype, ...]
    precision: Any
    plan: MatmulPlan | None = None
    reads: tuple[Elementwise | None, Elementwise | None] = (None, None)
    ragged: int | None = None
    weights: int = 1
    semiring: Semiring = SUM_PROD
    lefts: int = 1

    @property
    def is_planned(self) -> bool:
        return self.plan is not None

    @property
    def sum_dtype(self) -> np.dtype:
        """What the caller would have the sums rounded to."""
        return self.dtypes[0]

    def parts[T](self, inputs: Sequence[T]) -> tuple[list[T], list[T], list[T]]:
        """The factors, the epilogue's arguments, and the group sizes if there are any."""
        first, last = self.lefts + self.weights, len(inputs) - (self.ragged is not None)
        return list(inputs[:first]), list(inputs[first:last]), list(inputs[last:])

    def numerics_for(self, arrays: Sequence[Any]) -> Numerics | str:
        own, labels = self.parts(arrays)[0], self.parts(self.signature.inputs)[0]
        kept = (*self.signature.outputs[0], *self.signature.whole)
        return factors.numerics_of(own, labels, kept, self.sum_dtype, self.precision)

    def unserved(self, *arrays: Any) -> str | None:
        if reason := _operands.unserved(arrays):
            return reason
        rest = [x.dtype for x in self.parts(arrays)[1] if x.dtype != bool]
        chosen = numerics.unserved([*rest, *self.dtypes]) or self.numerics_for(arrays)
        return chosen if isinstance(chosen, str) else None

    def holds_rows(self, arrays: Sequence[Any]) -> bool:
        """Whether the result's rows can be rows of registers; decoded weights take that place."""
        chosen = self.numerics_for(arrays)
        is_plain = not isinstance(chosen, str) and chosen.dtype.itemsize == 1
        return is_plain or not any(map(is_quantized, arrays))

    def typical(self, arrays: Sequence[Any]) -> Sequence[Any]:
        if self.ragged is None:
            return arrays
        rows, count = self.signature.sizes(arrays)[self.ragged], len(arrays[-1])
        sizes = np.random.default_rng(0).multinomial(rows, np.ones(count) / count)
        return *arrays[:-1], jnp.asarray(sizes, jnp.int32)

    def localized(self, first: Callable[[int], Any], arrays: Sequence[Any]) -> Sequence[Any]:
        if self.ragged is None or (start := first(self.ragged)) is None:
            return arrays
        rows = self.signature.sizes(arrays)[self.ragged]
        return *arrays[:-1], groups.within(arrays[-1], start, rows)

    def launch(
        self,
        target: Target,
        arrays: Sequence[Any],
        epilogue: Callable[..., Any] | None = None,
        cost: int = 0,
        out: Any = None,
        rows: jax.Array | None = None,
        into: jax.Array | None = None,
        finish: Callable[..., Callable[[], None]] | None = None,
        stores: bool = True,
    ) -> list[Any]:
        """Runs the kernel on non-empty arrays.

        `cost` is the epilogue's, in instructions. `out` is the type of a quantised result. With
        `rows`, the first array is a matrix, and the operand is those rows of it: they are ragged.
        The product is added `into` an array of float32, if one is given. `finish` is as in `gemm`.
        Unless it `stores` the first output, that is left out of the kernel and of the results.
        """
        chosen, sizes = self.numerics_for(arrays), self.signature.sizes(arrays)
        assert not isinstance(chosen, str)
        given, arguments, tables = self.parts(arrays)
        if rows is not None:
            assert self.ragged is not None
            sizes[self.ragged] = len(rows)
            # wgmma contracts the rows of a stage only if they have 16 bits.
            is_contracted = self.ragged not in self.signature.outputs[0]
            if target.backend == "tpu" or (is_contracted and chosen.dtype.itemsize != 2):
                target.note("the rows of a are gathered")
                given[0], rows = routes.summed(target, given[0], rows[:, None]), None
        arranged = self._arranged(sizes, given, out)
        operands, reads = self._factors(target, given, arranged, chosen, rows is not None)
        for number, x in enumerate(arguments, 3):
            operands.append(arranged.lay(number, x.astype(jnp.int8) if x.dtype == bool else x))
        shapes = ([sizes[label] for label in labels] for labels in self.signature.outputs)
        results = [out] if out else list(map(jax.ShapeDtypeStruct, shapes, self.dtypes))
        numbers = [  # Each output's place among the arranged arrays.
            2 if labels == self.signature.outputs[0] else 2 + len(arguments) + n
            for n, labels in enumerate(self.signature.outputs)
        ]
        names = ["out", *(f"out{n}" for n in range(1, len(results)))]
        outs = dict(zip(names, map(arranged.lay, numbers, results), strict=True))
        if into is not None:
            outs["out"] = arranged.lay(2, into)
        tiles = [x for x, number in zip(outs.values(), numbers, strict=True) if number == 2]
        taps = 0 if rows is None else max(1, len(rows) // len(given[0]))
        problem = problems.describe(
            arranged, chosen, self.lefts, self.weights, operands, tiles, cost, any(reads), taps
        )
        if not stores:
            del outs["out"], numbers[0], results[0]
        kinds: dict[str, Any] = {"sizes": arranged.groups} if arranged.groups else {}
        left, projection = arranged.axes[0], None
        if rows is not None and arranged.groups:
            kinds["rows"], tables = TABLE, [*tables, rows]
            left = tuple(_ROW if axis == arranged.groups.axis else axis for axis in left)
            projection = (arranged.groups.axis,), lambda at, rows, sizes: {_ROW: rows[at]}

        def kernel(plan: MatmulPlan) -> Kernel:
            if self.lefts > 1:  # Each product has a ring of its own.
                plan = plan.replace(stages=max(1, plan.stages // self.lefts))
            return gemm(
                plan._levels(arranged.batches, arranged.contracted, target.device),
                dict.fromkeys(_LEFTS[self.lefts], left),
                dict.fromkeys(_NAMES[self.weights], arranged.axes[1]),
                {f"arg{n}": arranged.axes[3 + n] for n in range(len(arguments))},
                {name: arranged.axes[n] for name, n in zip(outs, numbers, strict=True)},
                epilogue,
                reads,
                kinds,
                projection,
                finish,
                None if into is None else "loading" if plan._splits_k else "adding",
                None if stores else (M, N),
                instruction=chosen.instruction,
                semiring=self.semiring,
                promote_every=min(plan.tile[2], numerics.PROMOTION) if chosen.promotes else None,
            )

        name = self.semiring.name * (self.semiring != SUM_PROD)
        problem = dataclasses.replace(problem, semiring=name, reads_sums=finish is not None)
        inputs = operands + tables
        leaves = launch_planned(target, self.name, problem, self.plan, kernel, inputs, outs)
        return _operands.assembled(results, leaves)

    def _arranged(self, sizes: dict[int, int], given: Sequence[Any], out: Any) -> Arrangement:
        """Its arrays are the two sides, the first output, the arguments and the other outputs."""
        (a, *_, b), labels, group = self.parts(self.signature.inputs)
        first, *others = self.signature.outputs
        every = (a, b, first, *labels, *others)
        apart = {
            label
            for x, own in zip((given[0], given[-1], out), every, strict=False)
            for label in factors.blocked_labels(x, own)
        }
        ragged = None if self.ragged is None else (self.ragged, group[0][0])
        return arrangement.arrange(every, sizes, apart, ragged)

    def _factors(
        self,
        target: Target,
        given: Sequence[Any],
        arranged: Arrangement,
        chosen: Numerics,
        is_gathered: bool,
    ) -> tuple[list[Any], list[list[Callable[..., Any]]]]:
        """The factors as the kernel takes them, and the functions that it reads them through."""
        operands, reads = [], [[], []]
        names = *_LEFTS[self.lefts], *_NAMES[self.weights]
        for number, (name, x) in enumerate(zip(names, given, strict=True)):
            side = int(number >= self.lefts)
            read = self.reads[side]
            is_second = not side and is_quantized(given[-1])
            if is_quantized(x) and chosen.dtype.itemsize > 1:
                packed = arranged.lay(side, x)
                axes = arranged.axes[side]
                if (
                    is_second
                    or chosen.instruction != "wgmma"
                    or axes[packed.axis] not in (M, N, K)
                    or (arranged.groups and arranged.groups.axis == axes[packed.axis])
                    or (target.backend == "tpu" and x.axis == -1 and packed.code.bits < 8)
                ):
                    target.note(f"{name} is dequantised")
                    x = _operands.dense(x.astype(chosen.dtype))
            if (
                not is_quantized(x)
                and x.dtype != chosen.dtype
                and not numerics.pair_up([x.dtype, chosen.dtype])
            ):
                target.note(f"{name} is converted to {chosen.dtype}")
                x, read = (read.on_arrays(x) if read else x).astype(chosen.dtype), None
            reads[side] = [read] if read else []
            if is_gathered and not side and (groups := arranged.groups):
                extents = Space({**arranged.sizes, groups.axis: len(x)})
                operands.append(x.reshape(extents.only(arranged.axes[0]).shape))
            else:
                operands.append(arranged.lay(side, x))
        return operands, reads
