"""What the public products share: checks of their arguments, and the call of the operation."""

from __future__ import annotations

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding
from jax.typing import ArrayLike

from jtile import _backends, _primitive
from jtile._backends import Backend
from jtile._elementwise import Elementwise
from jtile._operands import is_quantized
from jtile._operations import Signature
from jtile._products import numerics
from jtile._products.contraction import Contraction
from jtile._products.encoded import Encoded
from jtile._products.plans import MatmulPlan
from jtile._quantized import schemes
from jtile._quantized.array import QuantizedArray
from pallas_kernels.space.algebra import SUM_PROD, Semiring

type Factor = ArrayLike | QuantizedArray


@dataclasses.dataclass(frozen=True)
class Options:
    """The keywords that every product takes, as one static argument."""

    name: str
    dtype: Any
    precision: Any
    plan: MatmulPlan | None
    backend: Backend | None
    out_sharding: Any
    out_format: str | None = None
    out_block: Any = None
    semiring: Semiring = SUM_PROD

    def __post_init__(self) -> None:
        if not isinstance(self.semiring, Semiring):
            raise TypeError(
                f"{self.name}: semiring is {self.semiring!r}; give jtile.MIN_PLUS, jtile.MAX_PLUS "
                "or a jtile.Semiring."
            )
        if self.plan is not None and not isinstance(self.plan, MatmulPlan):
            raise TypeError(
                f"{self.name}: plan is {self.plan!r}; give a jtile.MatmulPlan, "
                "or None to have one chosen."
            )
        if self.plan is not None:
            self.plan._check(self.name)
        if not isinstance(self.out_sharding, NamedSharding | jax.P | None):
            raise TypeError(
                f"{self.name}: out_sharding is {self.out_sharding!r}; "
                "give a PartitionSpec or a NamedSharding."
            )
        if self.out_block is not None and self.out_format is None:
            raise ValueError(
                f"{self.name}: out_block is for a quantised result; give out_format too."
            )
        vars(self).update(precision=hashable(self.precision), out_block=hashable(self.out_block))

    def result_dtype(self, *promoted: Any) -> np.dtype:
        dtype = result_type(*promoted) if self.dtype is None else self.dtype
        return jax.dtypes.canonicalize_dtype(dtype)

    def canonical_precision(self) -> Any:
        return numerics.canonical_precision(self.name, self.precision)

    def apply(self, operation: Any, *operands: Any) -> Any:
        if self.out_format is not None:
            (shape,), (dtype,) = operation.shapes(operands), operation.dtypes
            if self.dtype is None and jnp.issubdtype(dtype, jnp.floating) and dtype.itemsize == 1:
                dtype = np.dtype(jnp.bfloat16)  # Codes cannot stand for fp8 itself.
            scheme = schemes.scheme_of(self.name, self.out_format, self.out_block, -1, shape, dtype)
            operation = Encoded(
                dataclasses.replace(operation, dtypes=(np.dtype("float32"),)), scheme
            )
        sharding = self.out_sharding
        specs = (
            None
            if sharding is None
            else [sharding.spec if isinstance(sharding, NamedSharding) else sharding]
        )
        backend = _backends.resolve(self.name, self.backend)
        return _primitive.apply(backend, operation, *operands, out_specs=specs)[0]


def hashable(value: Any) -> Any:
    return tuple(map(hashable, value)) if isinstance(value, list) else value


def result_type(*operands: Any) -> np.dtype:
    """As in `jnp`, but beside a quantised array, plain fp8 is one more kind of code."""
    if any(map(is_quantized, operands)):
        operands = tuple(
            x.dtype if is_quantized(x) else x
            for x in operands
            if is_quantized(x) or x.dtype.itemsize > 1
        )
    return jnp.result_type(*operands)


def arrays(call: str, *operands: Any) -> list[Any]:
    for number, x in enumerate(operands, 1):
        if isinstance(x, list | tuple | dict | None):
            remedy = "pass an array" if x is None else "convert it with jnp.asarray"
            raise TypeError(f"{call}: operand {number} is a {type(x).__name__}; {remedy}.")
    return [x if is_quantized(x) else jnp.asarray(x) for x in operands]


def plain(call: str, *operands: Any) -> list[jax.Array]:
    """`arrays`, for a call that takes no quantised one."""
    if any(map(is_quantized, operands)):
        raise TypeError(f"{call}: an operand is a QuantizedArray; pass jtile.dequantize of it.")
    return arrays(call, *operands)


def promoted(*operands: Any) -> list[Any]:
    """Gives weakly typed operands the others' dtype. Kernels promote the rest."""
    return [
        x.astype(result_type(*operands)) if not is_quantized(x) and x.weak_type else x
        for x in operands
    ]


def contract(
    options: Options,
    signature: Signature,
    a: Any,
    b: Any,
    *group_sizes: jax.Array,
    ragged: int | None = None,
    reads: tuple[Elementwise | None, Elementwise | None] = (None, None),
) -> jax.Array:
    dtypes = (options.result_dtype(a, b),)
    operation = Contraction(
        options.name, signature, dtypes, options.canonical_precision(), options.plan, reads, ragged
    )
    return options.apply(operation, *promoted(a, b), *group_sizes)
