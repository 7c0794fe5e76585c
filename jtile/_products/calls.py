"""What the public products share: checks of their arguments, and the call of the operation."""

from __future__ import annotations

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding

from jtile import _backends, _primitive
from jtile._backends import Backend
from jtile._elementwise import Elementwise
from jtile._operations import Operation, Signature
from jtile._products import numerics
from jtile._products.contraction import Contraction
from jtile._products.plans import MatmulPlan


@dataclasses.dataclass(frozen=True)
class Options:
    """The keywords that every product takes, as one static argument."""

    name: str
    dtype: Any
    precision: Any
    plan: MatmulPlan | None
    backend: Backend | None
    out_sharding: Any

    def __post_init__(self) -> None:
        if self.plan is not None and not isinstance(self.plan, MatmulPlan):
            raise TypeError(
                f"{self.name}: plan is {self.plan!r}; give a jtile.MatmulPlan, "
                "or None to have one chosen."
            )
        if self.plan is not None:
            self.plan.check(self.name)
        if not isinstance(self.out_sharding, NamedSharding | jax.P | None):
            raise TypeError(
                f"{self.name}: out_sharding is {self.out_sharding!r}; "
                "give a PartitionSpec or a NamedSharding."
            )
        if isinstance(self.precision, list):
            object.__setattr__(self, "precision", tuple(self.precision))

    def result_dtype(self, *promoted: Any) -> np.dtype:
        dtype = jnp.result_type(*promoted) if self.dtype is None else self.dtype
        return jax.dtypes.canonicalize_dtype(dtype)

    def canonical_precision(self) -> Any:
        return numerics.canonical_precision(self.name, self.precision)

    def apply(self, operation: Operation, *operands: jax.Array) -> jax.Array:
        sharding = self.out_sharding
        specs = (
            None
            if sharding is None
            else [sharding.spec if isinstance(sharding, NamedSharding) else sharding]
        )
        backend = _backends.resolve(self.name, self.backend)
        return _primitive.apply(backend, operation, *operands, out_specs=specs)[0]


def arrays(call: str, *operands: Any) -> list[jax.Array]:
    for x in operands:
        if isinstance(x, list | tuple | dict | None):
            raise TypeError(
                f"{call}: an operand is a {type(x).__name__}; convert it with jnp.asarray."
            )
    return [jnp.asarray(x) for x in operands]


def promoted(*operands: jax.Array) -> list[jax.Array]:
    """Gives weakly typed operands the others' dtype. Kernels promote the rest."""
    return [x.astype(jnp.result_type(*operands)) if x.weak_type else x for x in operands]


def contract(
    options: Options,
    signature: Signature,
    a: jax.Array,
    b: jax.Array,
    reads: tuple[Elementwise | None, Elementwise | None] = (None, None),
) -> jax.Array:
    dtypes = (options.result_dtype(a, b),)
    operation = Contraction(
        options.name, signature, dtypes, options.canonical_precision(), options.plan, reads
    )
    return options.apply(operation, *promoted(a, b))
