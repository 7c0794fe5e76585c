"""What the public products share: checks of their arguments, and the call of the operation."""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name
from jax.sharding import NamedSharding

from jtile import _backends, _primitive
from jtile._backends import Backend
from jtile._operations import Signature
from jtile._products import numerics
from jtile._products.contraction import Contraction
from jtile._products.plans import MatmulPlan

RESIDUAL_NAMES = ("jtile_product",)


def arrays(call: str, *operands: Any) -> list[jax.Array]:
    if any(isinstance(x, list | tuple | dict | None) for x in operands):
        kinds = ", ".join(
            type(x).__name__ if isinstance(x, list | tuple | dict | None) else "array"
            for x in operands
        )
        raise TypeError(f"{call}: the operands are ({kinds}); convert each with jnp.asarray.")
    return [jnp.asarray(x) for x in operands]


def promoted(a: jax.Array, b: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Gives a weakly typed operand the other's dtype. Kernels promote the rest."""
    dtype = jnp.result_type(a, b)
    a, b = (x.astype(dtype) if x.weak_type else x for x in (a, b))
    return a, b


def contract(
    name: str,
    signature: Signature,
    a: jax.Array,
    b: jax.Array,
    *,
    dtype: Any,
    precision: Any,
    plan: MatmulPlan | None,
    backend: Backend | None,
    out_sharding: Any,
) -> jax.Array:
    if plan is not None and not isinstance(plan, MatmulPlan):
        raise TypeError(
            f"{name}: plan is {plan!r}; give a jtile.MatmulPlan, or None to have one chosen."
        )
    dtype = jax.dtypes.canonicalize_dtype(jnp.result_type(a, b) if dtype is None else dtype)
    operation = Contraction(
        name, signature, (dtype,), numerics.canonical_precision(name, precision), plan
    )
    spec = out_sharding.spec if isinstance(out_sharding, NamedSharding) else out_sharding
    backend = _backends.resolve(name, backend)
    (out,) = _primitive.apply(
        backend, operation, *promoted(a, b), out_specs=None if spec is None else [spec]
    )
    return checkpoint_name(out, RESIDUAL_NAMES[0])
