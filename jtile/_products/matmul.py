"""`matmul`."""

from __future__ import annotations

import functools
from typing import Any

import jax
from jax import lax
from jax.typing import ArrayLike, DTypeLike

from jtile._backends import Backend
from jtile._operations import Signature
from jtile._products import calls
from jtile._products.plans import MatmulPlan

_STATIC = (
    "transpose_a",
    "transpose_b",
    "out_dtype",
    "precision",
    "plan",
    "backend",
    "out_sharding",
)


@functools.partial(jax.jit, static_argnames=_STATIC)
def matmul(
    a: ArrayLike,
    b: ArrayLike,
    *,
    transpose_a: bool = False,
    transpose_b: bool = False,
    out_dtype: DTypeLike | None = None,
    precision: lax.PrecisionLike = None,
    plan: MatmulPlan | None = None,
    backend: Backend | None = None,
    out_sharding: Any = None,
) -> jax.Array:
    """The matrix product, with the shapes, broadcasting and result dtype of `jnp.matmul`.

    Args:
        a: `[..., m, k]`, or a vector `[k]`.
        b: `[..., k, n]`, or a vector `[k]`.
        transpose_a: Whether `a` is given as `[..., k, m]`.
        transpose_b: Whether `b` is given as `[..., n, k]`.
        out_dtype: The result's dtype. Sums are float32, or int32, whatever it is.
        precision: As in `lax`. By default float32 is multiplied as tf32; "highest" is true float32.
        plan: How to cut up the work. By default one is chosen for the shapes and the device.
        backend: See `use_backend`.
        out_sharding: The result's sharding on an explicit mesh.

    Returns:
        `[..., m, n]`.
    """
    signature, a, b = _signature("matmul", a, b, transpose_a, transpose_b)
    return calls.contract(
        "matmul",
        signature,
        a,
        b,
        dtype=out_dtype,
        precision=precision,
        plan=plan,
        backend=backend,
        out_sharding=out_sharding,
    )


def _signature(
    call: str, a: Any, b: Any, transpose_a: bool, transpose_b: bool
) -> tuple[Signature, Any, Any]:
    """The labels of a broadcasting product, and its operands less the axes that are broadcast."""
    a, b = calls.arrays(call, a, b)
    shapes = f"{call}: a has shape {a.shape} and b has shape {b.shape}"
    if not a.ndim or not b.ndim:
        raise ValueError(f"{shapes}; each must have at least one axis. Scale with * instead.")
    batch = list(range(max(a.ndim, b.ndim) - 2))
    m, n, k = range(len(batch), len(batch) + 3)
    left = (
        [*batch[len(batch) + 2 - a.ndim :], *((k, m) if transpose_a else (m, k))]
        if a.ndim > 1
        else [k]
    )
    right = (
        [*batch[len(batch) + 2 - b.ndim :], *((n, k) if transpose_b else (k, n))]
        if b.ndim > 1
        else [k]
    )
    of_a, of_b = dict(zip(left, a.shape, strict=True)), dict(zip(right, b.shape, strict=True))
    if of_a[k] != of_b[k]:
        raise ValueError(f"{shapes}; the contracted sizes {of_a[k]} and {of_b[k]} must be equal.")
    unequal = [x for x in batch if x in of_a and x in of_b and of_a[x] != of_b[x]]
    for x in unequal:
        if 1 not in (of_a[x], of_b[x]):
            raise ValueError(
                f"{shapes}; the batch sizes {of_a[x]} and {of_b[x]} must be equal, or one of them 1."
            )
    out = tuple(x for x in (*batch, m, n) if x in of_a or x in of_b)
    kept = [tuple(x for x in sizes if x not in unequal or sizes[x] != 1) for sizes in (of_a, of_b)]
    a, b = (
        x.squeeze([i for i, label in enumerate(labels) if label not in keep])
        for x, labels, keep in zip((a, b), (left, right), kept, strict=True)
    )
    return Signature(tuple(kept), (out,)), a, b
