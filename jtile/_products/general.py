"""`dot_general` and `einsum`."""

from __future__ import annotations

import dataclasses
import operator
from collections.abc import Sequence
from typing import Any, cast

import jax
import jax.numpy as jnp
import opt_einsum
import opt_einsum.parser
from jax import lax
from jax.typing import DTypeLike

from jtile import _operands, _primitive
from jtile._backends import Backend
from jtile._operations import Signature
from jtile._products import calls
from jtile._products.calls import Factor, Options
from jtile._products.plans import MatmulPlan


def dot_general(
    lhs: Factor,
    rhs: Factor,
    dimension_numbers: lax.DotDimensionNumbers,
    precision: lax.PrecisionLike = None,
    preferred_element_type: DTypeLike | None = None,
    *,
    out_sharding: Any = None,
    plan: MatmulPlan | None = None,
    backend: Backend | None = None,
) -> jax.Array:
    """`lax.dot_general`, by jtile's kernels. It fits the `dot_general=` argument of Flax's layers.

    No operand is transposed in memory unless its last axis is a batch axis, or the two operands
    end in different contracted axes. `plan` and `backend` are as in `matmul`.
    """
    try:
        numbers = tuple(
            (tuple(map(operator.index, a)), tuple(map(operator.index, b)))
            for a, b in dimension_numbers
        )
    except (TypeError, ValueError):
        numbers = ()
    if len(numbers) != 2:
        raise TypeError(
            f"dot_general: dimension_numbers is {dimension_numbers!r}; give ((lhs_contracting, "
            "rhs_contracting), (lhs_batch, rhs_batch)), each a sequence of axes."
        )
    options = Options("dot_general", preferred_element_type, precision, plan, backend, out_sharding)
    return _dot_general(options, numbers, lhs, rhs)


@_primitive.jit(static=2)
def _dot_general(options: Options, numbers: Any, lhs: Any, rhs: Any) -> jax.Array:
    lhs, rhs = calls.arrays("dot_general", lhs, rhs)
    signature = signature_of("dot_general", numbers, lhs, rhs)
    return calls.contract(mixing(options, lhs, rhs), signature, lhs, rhs)


def mixing(options: Options, lhs: Any, rhs: Any) -> Options:
    """With the result's dtype from `lax`, for dtypes that it multiplies and `jnp` will not mix."""
    try:
        options.result_dtype(lhs, rhs)
    except jax.dtypes.TypePromotionError:
        vectors = (jax.ShapeDtypeStruct((1,), x.dtype) for x in (lhs, rhs))
        return dataclasses.replace(options, dtype=jax.eval_shape(lax.dot, *vectors).dtype)
    return options


def signature_of(call: str, numbers: Any, lhs: Any, rhs: Any) -> Signature:
    """The labels of `lax.dot_general`. Those of `lhs` are its axes' numbers."""
    (lhs_summed, rhs_summed), (lhs_batch, rhs_batch) = numbers
    where = (
        f"{call}: lhs has shape {lhs.shape}, rhs has shape {rhs.shape} "
        f"and dimension_numbers is {numbers}"
    )
    paired = (lhs_batch + lhs_summed, rhs_batch + rhs_summed)
    for axes, x in zip(paired, (lhs, rhs), strict=True):
        if len(set(axes)) != len(axes) or not set(axes) <= set(range(x.ndim)):
            raise TypeError(
                f"{where}; each must name distinct axes of its operand, counted from 0."
            )
    for left, right in numbers:
        if [lhs.shape[axis] for axis in left] != [rhs.shape[axis] for axis in right]:
            raise TypeError(
                f"{where}; axes {left} of lhs and {right} of rhs must have equal sizes."
            )
    a, partner = tuple(range(lhs.ndim)), dict(zip(*reversed(paired), strict=True))
    b = tuple(partner.get(axis, lhs.ndim + axis) for axis in range(rhs.ndim))
    out = (*lhs_batch, *(x for x in a if x not in b), *(x for x in b if x not in a))
    return Signature((a, b), (out,))


def einsum(
    subscripts: Any,
    /,
    *operands: Any,
    out: None = None,
    optimize: str | bool | Sequence[tuple[int, ...]] = "auto",
    precision: lax.PrecisionLike = None,
    preferred_element_type: DTypeLike | None = None,
    out_sharding: Any = None,
    plan: MatmulPlan | None = None,
    backend: Backend | None = None,
) -> jax.Array:
    """`jnp.einsum`, with each pairwise contraction by a kernel that writes the order asked for.

    Diagonals, and sums over an axis of one operand alone, are left to `jnp`. `plan` and `backend`
    are as in `matmul`.
    """
    if out is not None:
        raise NotImplementedError("einsum: JAX arrays are immutable, so out= must be None.")
    if not isinstance(subscripts, str):
        subscripts, operands = opt_einsum.parser.convert_interleaved_input((subscripts, *operands))
    options = Options("einsum", preferred_element_type, precision, plan, backend, out_sharding)
    return _einsum(options, subscripts, calls.hashable(optimize), tuple(operands))


@_primitive.jit(static=3)
def _einsum(options: Options, subscripts: str, optimize: Any, operands: Sequence[Any]) -> jax.Array:
    pending = calls.arrays("einsum", *operands)
    # Any size serves to order the contractions, so a symbolic one is given a stand-in.
    shapes = [tuple(n if isinstance(n, int) else 8 for n in x.shape) for x in pending]
    in_order = ((0, 1),) * (len(operands) - 1) or ((0,),)
    path = optimize if isinstance(optimize, str | tuple) else "optimal" if optimize else in_order
    try:
        steps: Any = opt_einsum.contract_path(
            subscripts, *shapes, shapes=True, einsum_call=True, optimize=cast(Any, path)
        )[1]
    except (ValueError, IndexError) as error:
        raise ValueError(
            f"einsum: {subscripts!r} does not fit operands of shapes {shapes}: {error}"
        ) from None
    options = dataclasses.replace(options, dtype=options.result_dtype(*pending))
    for number, (positions, _, step, *_) in enumerate(steps, 1):
        inputs, result = step.split("->")
        # A step lists its operands last first.
        taken = [
            (labels, pending.pop(at))
            for labels, at in zip(inputs.split(","), positions, strict=True)
        ][::-1]
        pending.append(_step(taken, result, options if number == len(steps) else _inner(options)))
    return pending[0]


def _step(taken: list[tuple[str, jax.Array]], result: str, options: Options) -> jax.Array:
    """Contracts labelled operands, from the left, to the labels `result`."""
    if len(taken) == 1:
        ((labels, x),) = taken
        return jnp.einsum(
            f"{labels}->{result}",
            _operands.dense(x).astype(options.dtype),
            out_sharding=options.out_sharding,
        )
    if len(taken) > 2:
        later = result + "".join(labels for labels, _ in taken[2:])
        kept = "".join(x for x in dict.fromkeys(taken[0][0] + taken[1][0]) if x in later)
        first = _step(taken[:2], kept, _inner(options))
        return _step([(kept, first), *taken[2:]], result, options)
    left, right = (_without_broadcasts(*own, *other) for own, other in (taken, taken[::-1]))
    (a, lhs), (b, rhs) = (
        _reduced(*left, right[0] + result, options),
        _reduced(*right, left[0] + result, options),
    )
    signature = Signature((tuple(map(ord, a)), tuple(map(ord, b))), (tuple(map(ord, result)),))
    return calls.contract(options, signature, lhs, rhs)


def _without_broadcasts(
    labels: str, x: jax.Array, others: str, other: jax.Array
) -> tuple[str, jax.Array]:
    """Drops each axis of extent 1 that is longer in the other operand."""
    sizes = dict(zip(others, other.shape, strict=True))
    dropped = [
        axis for axis, label in enumerate(labels) if x.shape[axis] == 1 != sizes.get(label, 1)
    ]
    kept = "".join(label for axis, label in enumerate(labels) if axis not in dropped)
    return kept, _operands.squeezed(x, dropped)


def _reduced(labels: str, x: jax.Array, needed: str, options: Options) -> tuple[str, jax.Array]:
    """Takes diagonals, and sums the axes that nothing else has."""
    kept = "".join(label for label in dict.fromkeys(labels) if label in needed)
    return kept, x if kept == labels else _step([(labels, x)], kept, _inner(options))


def _inner(options: Options) -> Options:
    return dataclasses.replace(options, out_sharding=None)
