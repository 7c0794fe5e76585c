"""What an operation states about itself: its axes, its definition, its kernels, its derivatives."""

from __future__ import annotations

import abc
import contextlib
import dataclasses
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jtile import _operands
from jtile._targets import Target

# For remat policies: the names of results, and of what else a backward pass needs.
OUTPUT, SAVED = "jtile_output", "jtile_saved"
NO_MESH = jax.sharding.AbstractMesh((), ())

type Labels = tuple[int, ...]  # One for each axis of an array. Equal labels are one axis.
type Assignment = Mapping[int, tuple[Any, ...]]  # The mesh axes that split each axis.


@dataclasses.dataclass(frozen=True)
class Signature:
    """The axes of an operation's inputs and outputs.

    Across devices, an axis may be split unless it is `whole`. If the outputs lack it, the
    devices' results are summed, but for the outputs whose numbers are `replicated`.
    """

    inputs: tuple[Labels, ...]
    outputs: tuple[Labels, ...]
    whole: frozenset[int] = frozenset()
    replicated: frozenset[int] = frozenset()

    @property
    def summed(self) -> tuple[int, ...]:
        kept = {label for labels in self.outputs for label in labels} | self.whole
        return tuple(sorted({label for labels in self.inputs for label in labels} - kept))

    def sizes(self, arrays: Sequence[Any]) -> dict[int, int]:
        pairs = zip(self.inputs, arrays, strict=True)
        return {label: n for labels, x in pairs for label, n in zip(labels, x.shape, strict=True)}

    def batched(self, dims: Sequence[int | None]) -> Signature:
        """With a new axis at `dims` of the inputs, and first in the outputs."""
        new = 1 + max(
            (label for labels in self.inputs + self.outputs for label in labels), default=0
        )
        inputs = (
            labels if dim is None else (*labels[:dim], new, *labels[dim:])
            for labels, dim in zip(self.inputs, dims, strict=True)
        )
        outputs = tuple((new, *labels) for labels in self.outputs)
        return dataclasses.replace(self, inputs=tuple(inputs), outputs=outputs)


@contextlib.contextmanager
def own_arithmetic() -> Iterator[None]:
    """JAX's checks on implicit promotion are for the caller's code, and not for an operation's."""
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        yield


def aligned(x: jax.Array, labels: Labels, frame: Sequence[int]) -> jax.Array:
    """`x`, shaped to broadcast over the labels of `frame`."""
    x = x.transpose([labels.index(label) for label in frame if label in labels])
    return jnp.expand_dims(x, [dim for dim, label in enumerate(frame) if label not in labels])


def summed(x: Any, assignment: Assignment, labels: Labels) -> Any:
    """One device's result with these `labels`, summed over the mesh axes that split only others."""
    own = {axis for label in labels for axis in assignment.get(label, ())}
    others = dict.fromkeys(axis for axes in assignment.values() for axis in axes if axis not in own)
    return jax.lax.psum(x, tuple(others)) if others else x


def join_neighbours(arrays: Sequence[Sequence[int]], apart: Collection[int]) -> list[list[Labels]]:
    """Groups axes that lie side by side, in the same order, in every array that has either."""

    def follows(first: int, second: int) -> bool:
        return (
            first not in apart
            and second not in apart
            and all(
                (first in labels) == (second in labels)
                and (first not in labels or labels.index(second) == labels.index(first) + 1)
                for labels in arrays
            )
        )

    grouped: list[list[Labels]] = []
    for labels in arrays:
        grouped.append(groups := [])
        for label in labels:
            if groups and follows(groups[-1][-1], label):
                groups[-1] += (label,)
            else:
                groups.append((label,))
    return grouped


class Operation(Hashable):
    """One device's part of a jtile call. Subclasses are frozen dataclasses.

    `jtile._primitive.apply` makes of it a JAX primitive that can be differentiated, batched,
    sharded and exported. In the rules, `apply(operation, *arrays)` calls any operation with this
    call's backend. Any input may be a `QuantizedArray`; under `vmap` its batch axis comes first.
    """

    name: str  # The public call, for messages.
    signature: Signature
    dtypes: tuple[Any, ...]  # Of the outputs. A quantised one has its `Scheme`.
    serves_tpu = True
    communicates = False  # Whether XLA would gather what its `across` does not.

    def shapes(self, arrays: Sequence[Any]) -> list[tuple[int, ...]]:
        sizes = self.signature.sizes(arrays)
        return [tuple(sizes[label] for label in labels) for labels in self.signature.outputs]

    def results(self, arrays: Sequence[Any]) -> list[Any]:
        """The types of the outputs."""
        return list(map(_operands.typed, self.shapes(arrays), self.dtypes))

    def expected(self, target: Target, *arrays: Any) -> Sequence[Any]:
        """The results that every plan must give, for tuning."""
        return self.reference(*arrays)

    def typical(self, arrays: Sequence[Any]) -> Sequence[Any]:
        """Operands to tune on, from random ones."""
        return arrays

    def localized(self, first: Callable[[int], Any], arrays: Sequence[Any]) -> Sequence[Any]:
        """One device's operands. `first(label)` is where its shards begin along a split axis."""
        return arrays

    @abc.abstractmethod
    def reference(self, *arrays: jax.Array) -> Sequence[jax.Array]:
        """The plain-JAX definition: the xla backend."""

    @abc.abstractmethod
    def run(self, target: Target, *arrays: jax.Array) -> Sequence[jax.Array]:
        """The same by kernels."""

    def summed(self, run: Apply, total: Callable[..., Any], arrays: Sequence[jax.Array]) -> Any:
        """The outputs when summed axes are split across devices, whose parts `total` adds up."""
        return total(run(self, *arrays))

    def admits(self, label: int, axes: tuple[Any, ...], assignment: Assignment) -> bool:
        """Whether mesh `axes` may split one more label. Only `across` can let two share any."""
        return all(set(taken).isdisjoint(axes) for taken in assignment.values())

    def across(
        self, run: Apply, axes: Assignment, first: Callable[[int], Any], arrays: Any
    ) -> Sequence[jax.Array] | None:
        """One device's outputs, where it must call collectives between its kernels; else None.

        `axes` are the mesh axes that split each label, and `run` runs any operation on one device.
        """
        return None

    def unserved(self, *arrays: Any) -> str | None:
        """Why no kernel computes this, if none does."""
        return None

    def outrun(self, *arrays: Any) -> str | None:
        """Why XLA is the better default though a kernel could serve, if it is."""
        return None

    def tile_kinds(self, types: Any, values: Sequence[Callable[[], Any]]) -> jax.Array | None:
        """For `explain`: its mask's tiles, `[b, h, rows, columns]`. `values` give the operands."""
        return None

    @property
    def fallback(self) -> str:
        """The backend that the default comes to away from a Hopper GPU."""
        return "xla"

    @property
    def first_alone(self) -> Operation | None:
        """The same with only its first output, if the others are saved for a backward pass."""
        return None

    @property
    def is_planned(self) -> bool:
        """Whether the caller chose the plan, which is then checked even if xla ends up running."""
        return False

    @abc.abstractmethod
    def batch(self, apply: Apply, arrays: Sequence[jax.Array], dims: Sequence[int | None]) -> Any:
        """The outputs under `vmap`, and their batch dimensions."""

    def each_in_turn(self, apply: Apply, arrays: Sequence[Any], dims: Sequence[int | None]) -> Any:
        """A `batch` that makes a call for each index, for operands that a launch has one of."""
        mapped = {
            number: _operands.with_batch_first(x, dim, 0)
            for number, (x, dim) in enumerate(zip(arrays, dims, strict=True))
            if dim is not None
        }

        def call(own: dict[int, Any]) -> Any:
            return apply(self, *(dict(enumerate(arrays)) | own).values(), one=True)

        return jax.lax.map(call, mapped), [0] * len(self.dtypes)

    @abc.abstractmethod
    def jvp(self, apply: Apply, arrays: Sequence[jax.Array], tangents: Sequence[Any]) -> Any:
        """The outputs and their tangents. A tangent that is zero is None."""

    def plain_tangents(
        self,
        arrays: Sequence[jax.Array],
        tangents: Sequence[Any],
        definition: Any = None,
        like: Sequence[jax.Array] = (),
    ) -> Any:
        """The outputs' tangents by a plain-JAX definition, for a `jvp` that has no kernel.

        Given the outputs as `like`, the definition need not follow shardings on an explicit mesh.
        """
        definition, shardings = definition or self.reference, [jax.typeof(x).sharding for x in like]
        if shardings and (axes := shardings[0].mesh.explicit_axes):
            specs = [sharding.spec for sharding in shardings]
            definition = jax.sharding.auto_axes(definition, axes=axes, out_sharding=specs)
        moves = {number: move for number, move in enumerate(tangents) if move is not None}

        def compute(own: dict[int, jax.Array]) -> Any:
            return definition(*(dict(enumerate(arrays)) | own).values())

        with own_arithmetic():
            moved = jax.jvp(compute, [{number: arrays[number] for number in moves}], [moves])[1]
        return [None if each.dtype == jax.dtypes.float0 else each for each in moved]

    def transpose(
        self, apply: Apply, cotangents: Any, arrays: Sequence[Any], wanted: Sequence[int]
    ) -> Sequence[jax.Array]:
        """The cotangents of the inputs numbered `wanted`, in which the operation is linear."""
        raise NotImplementedError(f"{self.name}: this call is not linear, so it has no transpose.")


type Apply = Callable[..., Sequence[jax.Array]]
