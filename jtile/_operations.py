"""What an operation states about itself: its axes, its definition, its kernels, its derivatives."""

from __future__ import annotations

import abc
import dataclasses
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import numpy as np

from jtile._targets import Target

# For remat policies: the names of results, and of what else a backward pass needs.
OUTPUT, SAVED = "jtile_output", "jtile_saved"

type Labels = tuple[int, ...]  # One for each axis of an array. Equal labels are one axis.


@dataclasses.dataclass(frozen=True)
class Signature:
    """The axes of an operation's inputs and outputs.

    Across devices, an axis may be split unless it is `whole`. If the outputs lack it, the
    devices' results are summed.
    """

    inputs: tuple[Labels, ...]
    outputs: tuple[Labels, ...]
    whole: frozenset[int] = frozenset()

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
        return Signature(
            tuple(inputs), tuple((new, *labels) for labels in self.outputs), self.whole
        )


class Operation(Hashable):
    """One device's part of a jtile call. Subclasses are frozen dataclasses.

    `jtile._primitive.apply` makes of it a JAX primitive that can be differentiated, batched,
    sharded and exported. In the rules, `apply(operation, *arrays)` calls any operation with this
    call's backend.
    """

    name: str  # The public call, for messages.
    signature: Signature
    dtypes: tuple[np.dtype, ...]  # Of the outputs.

    def shapes(self, arrays: Sequence[Any]) -> list[tuple[int, ...]]:
        sizes = self.signature.sizes(arrays)
        return [tuple(sizes[label] for label in labels) for labels in self.signature.outputs]

    @abc.abstractmethod
    def reference(self, *arrays: jax.Array) -> Sequence[jax.Array]:
        """The plain-JAX definition: the xla backend."""

    @abc.abstractmethod
    def run(self, target: Target, *arrays: jax.Array) -> Sequence[jax.Array]:
        """The same by kernels."""

    def summed(self, run: Apply, total: Callable[..., Any], arrays: Sequence[jax.Array]) -> Any:
        """The outputs when summed axes are split across devices, whose parts `total` adds up."""
        return total(run(self, *arrays))

    def unserved(self, *arrays: Any) -> str | None:
        """Why no kernel computes this, if none does."""
        return None

    def outrun(self, *arrays: Any) -> str | None:
        """Why XLA is the better default though a kernel could serve, if it is."""
        return None

    @property
    def fallback(self) -> str:
        """The backend that the default comes to away from a Hopper GPU."""
        return "xla"

    @property
    def is_planned(self) -> bool:
        """Whether the caller chose the plan, which is then checked even if xla ends up running."""
        return False

    @abc.abstractmethod
    def batch(self, apply: Apply, arrays: Sequence[jax.Array], dims: Sequence[int | None]) -> Any:
        """The outputs under `vmap`, and their batch dimensions."""

    @abc.abstractmethod
    def jvp(self, apply: Apply, arrays: Sequence[jax.Array], tangents: Sequence[Any]) -> Any:
        """The outputs and their tangents. A tangent that is zero is None."""

    def transpose(
        self, apply: Apply, cotangents: Any, arrays: Sequence[Any], wanted: int
    ) -> jax.Array:
        """The cotangent of the input numbered `wanted`, in which the operation is linear."""
        raise NotImplementedError(f"{self.name}: this call is not linear, so it has no transpose.")


type Apply = Callable[..., Sequence[jax.Array]]
