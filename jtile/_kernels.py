"""Users' own kernels, as JAX functions."""

from __future__ import annotations

import dataclasses
import functools
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jtile import _backends, _listed_levels, _operands, _primitive
from jtile._backends import Backend
from jtile._operands import for_kernel, is_quantized
from jtile._operations import Apply, Operation, Signature
from jtile._targets import Target
from pallas_kernels import tile
from pallas_kernels.space.axes import Axis
from pallas_kernels.space.device import Device
from pallas_kernels.space.levels import Levels
from pallas_kernels.targets import hopper, ir
from pallas_kernels.tile import batching
from pallas_kernels.tile.kernels import OperandAxes

_WARNED: set[str] = set()


class Kernel:
    """A kernel: call it on arrays, under `jax.jit` or not. `jtile.kernel` makes these.

    `jax.vmap` gives it a batch axis. It has derivatives once `defvjp` or `defjvp` gives them.

    A rule that computes outputs gets the keywords that describe them, as the call gave them, to
    pass on. Arrays that outputs start from are no such keywords: they follow the inputs.
    """

    def __init__(self, definition: tile.Kernel, others: tuple[Levels, ...] = ()) -> None:
        functools.update_wrapper(self, definition.body, updated=())
        self._definition, self._others = definition, others
        self._derivative: Callable[..., Any] = lambda call, *_: call
        self._vmap_rule: Callable[..., Any] | None = None
        self._sharded: frozenset[Axis] = frozenset()

    @property
    def levels(self) -> Levels:
        return self._definition.levels

    def with_levels(self, levels: Levels | Sequence[Levels]) -> Kernel:
        """The same body and rules under another partitioning, or a list of them as for `kernel`."""
        other, (first, *others) = Kernel(self._definition), _listed("with_levels", levels)
        definition = dataclasses.replace(self._definition, levels=first)
        vars(other).update(vars(self), _definition=definition, _others=tuple(others))
        return other

    def __call__(self, *inputs: Any, backend: Backend | None = None, **outputs: Any) -> Any:
        """Runs the kernel, and returns its output, or a tuple of them.

        Args:
            inputs: An array for each of the body's first parameters. The rest are outputs.
            backend: As for `jtile.use_backend`, but a kernel has no plain-JAX definition: "xla" is
                refused, `use_backend("xla")` leaves the default, and away from a Hopper GPU the
                default is "interpret".
            outputs: By name, a dtype (by default that of the first input that is no table), a
                `jax.ShapeDtypeStruct`, or an array whose values unwritten cells will keep. A
                `QuantizedArray`, or `jax.eval_shape` of one, asks for an output of its kind.
        """
        name = self._definition.name
        if backend == "xla":
            raise ValueError(
                f"{name}: a kernel has no xla backend; use 'hopper', 'tpu' or 'interpret'."
            )
        backend = _backends.resolve(name, backend)
        backend = None if backend == "xla" else backend
        arrays = [x if is_quantized(x) else jnp.asarray(x) for x in inputs]
        described = {key: for_kernel(x) for key, x in outputs.items()}
        operands = self._definition.bind(list(map(for_kernel, arrays)), described)
        arrays += [jnp.asarray(outputs[out.name]) for out in operands if out.is_initialised]
        outs = tuple(
            (
                out.name,
                out.extents.shape,
                outputs[out.name]._scheme if out.packing else out.dtype,
                out.is_initialised,
            )
            for out in operands
            if out.is_output
        )
        ranks = tuple(len(operand.shape) for operand in operands)
        kept = {out.name for out in operands if out.is_initialised}
        keywords = {key: x for key, x in outputs.items() if key not in kept}
        vmap_rule = self._vmap_rule and _Bound(self._vmap_rule, tuple(keywords.items()))
        operation = _Launch(self._definition, outs, ranks, self._sharded, vmap_rule, self._others)

        def bound(rule: Callable[..., Any]) -> Callable[..., Any]:
            def checked(*args: Any) -> Any:
                results, rest = rule(*args, **keywords)
                operation.require_results(results, operation.results(arrays))
                return results, rest

            return checked

        return self._derivative(lambda *arrays: _call(backend, operation, *arrays), bound)(*arrays)

    def defvjp(self, fwd: Callable[..., Any], bwd: Callable[..., Any]) -> None:
        """Gives the kernel reverse-mode derivatives, by rules as `jax.custom_vjp` takes them."""

        def with_rule(call: Callable[..., Any], bound: Callable[..., Any]) -> Callable[..., Any]:
            wrapped = jax.custom_vjp(call)
            wrapped.defvjp(bound(fwd), bwd)
            return wrapped

        self._derivative = with_rule

    def defjvp[F: Callable[..., Any]](self, rule: F) -> F:
        """Gives the kernel derivatives, by a rule as `jax.custom_jvp` takes it. Replaces `defvjp`.

        Reverse mode follows if the tangent is made by transposable functions, as `jtile.matmul` is.
        """

        def with_rule(call: Callable[..., Any], bound: Callable[..., Any]) -> Callable[..., Any]:
            wrapped = jax.custom_jvp(call)
            wrapped.defjvp(bound(rule))
            return wrapped

        self._derivative = with_rule
        return rule

    def defvmap[F: Callable[..., Any]](self, rule: F) -> F:
        """Replaces the batch axis that `vmap` adds, by a rule as `custom_vmap` takes it.

        `rule(axis_size, in_batched, *inputs)` has batch axes first and gives `(outs, out_batched)`.
        """
        self._vmap_rule = rule
        return rule

    def defsharding(self, *axes: Axis) -> None:
        """Lets these axes be split across devices; any other is gathered first.

        Each device then sees its part as the whole problem, with coordinates from zero. If the
        outputs lack an axis, the devices' results are summed.
        """
        known = {axis for _, own in self._definition.operands for axis in own or ()}
        if (groups := self._definition.groups) and {groups[1].axis, groups[1].by} & set(axes):
            raise ValueError(
                "defsharding: a ragged axis and its groups stay whole; split them in shard_map."
            )
        if unknown := [axis for axis in axes if axis not in known]:
            raise ValueError(
                f"defsharding: no operand has axis {unknown[0]!r}; choose from {sorted(known)}."
            )
        self._sharded = frozenset(axes)


def kernel(
    levels: Levels | Sequence[Levels],
    sizes: Mapping[Axis, int] | None = None,
    /,
    **operands: OperandAxes,
) -> Callable[[Callable[..., None]], Kernel]:
    """Makes a kernel of a function on tiles.

    Args:
        levels: How the problem is cut into tiles, and who takes them. Given a list, the kernel
            runs by the first until `jtile.autotune` has chosen among them.
        sizes: The sizes of axes that no operand has, such as the taps of a pooling window.
        operands: The axes of each of the function's parameters, or `jtile.TABLE`. An axis that
            an output lacks is contracted, and one that an input lacks is broadcast.
    """
    if "backend" in operands:
        raise ValueError(
            "kernel: 'backend' is an argument of every kernel's call; rename that operand."
        )
    first, *others = _listed("kernel", levels)
    define = tile.kernel(first, sizes, **operands)
    return lambda body: Kernel(define(body), tuple(others))


def _listed(call: str, levels: Any) -> list[Levels]:
    each = list(levels) if isinstance(levels, list | tuple) else [levels]
    if not each or not all(isinstance(one, Levels) for one in each):
        raise TypeError(
            f"{call}: got {levels!r} for the levels; start from jtile.Levels.leaf(...), and give "
            "one result or a list of them."
        )
    return list(dict.fromkeys(each))


@_primitive.jit(static=2)
def _call(backend: Backend | None, operation: _Launch, *arrays: jax.Array) -> Any:
    outs = _primitive.apply(backend, operation, *arrays)
    return tuple(outs) if len(outs) > 1 else outs[0]


@functools.lru_cache(maxsize=1024)
def _warn_if_hopper_refuses(
    kernel: tile.Kernel, operands: tuple[ir.Operand, ...], device: Device
) -> None:
    """The interpreter runs more than Hopper does, which an author should not learn on a GPU."""
    program = kernel.trace(operands)
    types = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in program.arguments]
    try:
        with jax.enable_x64(False):
            jax.eval_shape(
                functools.partial(hopper.launch, hopper.plan_kernel(program, device)), types
            )
    except Exception as error:  # Whatever stops the compiler must not stop the interpreter.
        if (message := str(error)) not in _WARNED:
            _WARNED.add(message)
            warnings.warn(
                f"{message} It is interpreted here, but Hopper will refuse it.", stacklevel=1
            )


@dataclasses.dataclass(frozen=True)
class _Bound:
    """`functools.partial`, but equal ones share a compiled program."""

    rule: Callable[..., Any]
    keywords: tuple[tuple[str, Any], ...]

    def __call__(self, *args: Any) -> Any:
        return self.rule(*args, **dict(self.keywords))


@dataclasses.dataclass(frozen=True)
class _Launch(Operation):
    """One call of a user's kernel. Its arrays are the inputs, then the initialised outputs."""

    kernel: tile.Kernel
    outs: tuple[tuple[str, tuple[int, ...], Any, bool], ...]  # The flag: is it initialised?
    ranks: tuple[int, ...]
    sharded: frozenset[Axis]
    vmap_rule: Callable[..., Any] | None
    others: tuple[Levels, ...]  # What tuning may choose in place of the kernel's own.

    @property
    def is_planned(self) -> bool:
        return True

    @property
    def fallback(self) -> Backend:
        return "interpret"

    def __post_init__(self) -> None:
        numbers: dict[Any, int] = {}
        labels = [
            tuple(numbers.setdefault(axis, len(numbers)) for axis in self._named(name, axes, rank))
            for (name, axes), rank in zip(self.kernel.operands, self.ranks, strict=True)
        ]
        inputs, outputs = labels[: -len(self.outs)], labels[-len(self.outs) :]
        inputs += [own for own, (*_, given) in zip(outputs, self.outs, strict=True) if given]
        whole = frozenset(number for axis, number in numbers.items() if axis not in self.sharded)
        dtypes = tuple(dtype for _, _, dtype, _ in self.outs)
        vars(self).update(
            name=self.kernel.name,
            signature=Signature(tuple(inputs), tuple(outputs), whole),
            dtypes=dtypes,
        )

    def _named(self, name: str, axes: tuple[Axis, ...] | None, rank: int) -> Sequence[Any]:
        """An operand's axes. A table's and a pool's are its own, so they are never split."""
        is_pool = self.kernel.pages is not None and self.kernel.pages[1].axis in (axes or ())
        return axes if axes and not is_pool else [(name, n) for n in range(rank + is_pool)]

    def shapes(self, arrays: Sequence[Any]) -> list[tuple[int, ...]]:
        sizes = self.signature.sizes(arrays)
        return [
            tuple(sizes.get(label, size) for label, size in zip(labels, shape, strict=True))
            for labels, (_, shape, _, _) in zip(self.signature.outputs, self.outs, strict=True)
        ]

    def require_results(self, results: Any, wanted: Sequence[Any]) -> None:
        """Refuses what a rule gave for the outputs, if the call would give other types."""
        found, wanted = (
            [f"{x.dtype}{list(x.shape)}" for x in jax.tree.leaves(each)]
            for each in (results, wanted)
        )
        if found != wanted:
            raise TypeError(
                f"{self.name}: a rule gave {', '.join(found)} for outputs that are "
                f"{', '.join(wanted)}; pass on the call's keywords, as in `def rule(*args, **outs)`"
                f" and `{self.name}(..., **outs)`."
            )

    def reference(self, *arrays: jax.Array) -> Sequence[jax.Array]:
        raise AssertionError("A kernel's call refuses the xla backend.")

    def run(self, target: Target, *arrays: jax.Array) -> Sequence[jax.Array]:
        count = len(self.ranks) - len(self.outs)
        initial, results = iter(arrays[count:]), self.results(arrays)
        outputs = {
            name: next(initial) if given else for_kernel(like)
            for (name, *_, given), like in zip(self.outs, results, strict=True)
        }
        inputs = list(map(for_kernel, arrays[:count]))
        kernel = _listed_levels.chosen(target, self.kernel, self.others, inputs, outputs)
        if target.backend == "interpret":
            _warn_if_hopper_refuses(kernel, kernel.bind(inputs, outputs), target.device)
        return _operands.assembled(results, target.launch(kernel, inputs, **outputs))

    def expected(self, target: Target, *arrays: jax.Array) -> Sequence[jax.Array]:
        """There is no plain definition, so other levels must agree with the first."""
        return dataclasses.replace(self, others=()).run(target, *arrays)

    def typical(self, arrays: Sequence[Any]) -> Sequence[Any]:
        names = [name for name, _ in self.kernel.operands]
        if self.kernel.queue:
            queue = arrays[names.index(self.kernel.queue)]
            return [jnp.arange(len(x), dtype=x.dtype) if x is queue else x for x in arrays]
        if self.kernel.groups is None:
            return arrays
        table, groups = self.kernel.groups
        pairs = zip(self.kernel.operands, arrays, strict=False)
        rows = [x.shape[a.index(groups.axis)] for (_, a), x in pairs if a and groups.axis in a]
        sizes = arrays[names.index(table)]
        even = jnp.full_like(sizes, rows[0] // len(sizes)) if rows else sizes
        return [even if x is sizes else x for x in arrays]

    def jvp(self, apply: Apply, arrays: Sequence[jax.Array], tangents: Sequence[Any]) -> Any:
        if any(tangent is not None for tangent in tangents):
            raise NotImplementedError(
                f"{self.name}: the kernel has no derivative; give it one with {self.name}.defvjp "
                f"or {self.name}.defjvp, or call it under lax.stop_gradient."
            )
        return apply(self, *arrays), [None] * len(self.outs)

    def batch(self, apply: Apply, arrays: Sequence[jax.Array], dims: Sequence[int | None]) -> Any:
        size, mapped = _operands.batch_size(arrays, dims), [dim is not None for dim in dims]
        arrays = [
            x if dim is None else _operands.with_batch_first(x, dim, size)
            for x, dim in zip(arrays, dims, strict=True)
        ]
        if self.vmap_rule is not None:
            outs, batched = map(jax.tree.leaves, self.vmap_rule(size, mapped, *arrays))
            each = [
                jax.ShapeDtypeStruct(x.shape[b:], x.dtype)
                for x, b in zip(outs, batched, strict=True)
            ]
            self.require_results(
                each, [_operands.typed(shape, dtype) for _, shape, dtype, _ in self.outs]
            )
            return outs, [0 if is_batched else None for is_batched in batched]
        names = [name for name, _ in self.kernel.operands]
        maps_groups = self.kernel.groups and mapped[names.index(self.kernel.groups[0])]
        if self.kernel.pages or self.kernel.queue or maps_groups:
            return self.each_in_turn(apply, arrays, [0 if each else None for each in mapped])
        count = len(self.ranks) - len(self.outs)
        for number in (n for n in range(count, len(arrays)) if not mapped[n]):
            arrays[number] = jnp.broadcast_to(arrays[number], (size, *arrays[number].shape))
        mapped = mapped[:count] + [True] * len(self.outs)
        kernel, axis = batching.batched(self.kernel, mapped)
        outs = tuple(
            (name, (size, *shape), dtype, given) for name, shape, dtype, given in self.outs
        )
        ranks = tuple(rank + is_mapped for rank, is_mapped in zip(self.ranks, mapped, strict=True))
        tables = any(
            is_mapped and axes is None
            for (_, axes), is_mapped in zip(self.kernel.operands, mapped, strict=True)
        )
        sharded = self.sharded if tables else self.sharded | {axis}  # A table is never split.
        others = tuple(levels._with_batch(axis) for levels in self.others)
        return apply(_Launch(kernel, outs, ranks, sharded, None, others), *arrays), [0] * len(outs)
