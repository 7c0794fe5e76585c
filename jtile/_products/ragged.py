"""`ragged_dot` and `ragged_dot_general`."""

from __future__ import annotations

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike, DTypeLike

from jtile import _operands, _primitive
from jtile._backends import Backend
from jtile._operations import Signature
from jtile._products import calls, epilogues, general, groups
from jtile._products.calls import Factor, Options
from jtile._products.epilogues import Function, Fused
from jtile._products.plans import MatmulPlan

_ROWS = lax.RaggedDotDimensionNumbers((((1,), (1,)), ((), ())), (0,), (0,))


def ragged_dot(
    lhs: Factor,
    rhs: Factor,
    group_sizes: ArrayLike,
    precision: lax.PrecisionLike = None,
    preferred_element_type: DTypeLike | None = None,
    group_offset: None = None,
    out_sharding: Any = None,
    *,
    bias: ArrayLike | None = None,
    activation: Function | None = None,
    plan: MatmulPlan | None = None,
    backend: Backend | None = None,
) -> jax.Array:
    """`lax.ragged_dot`: each consecutive group of rows times its own matrix.

    Sizes need no alignment. A negative one counts as zero, groups stop at the last row, and rows
    past their sum are zero, whatever `lhs` holds there. Other arguments are as in `matmul`.

    Args:
        lhs: `[m, k]`.
        rhs: `[g, k, n]`, plain or quantised.
        group_sizes: `[g]`, integers.
        bias: `[g, n]`, a row for each group; or `[n]`, one for all.
        activation: An elementwise function that follows it, in the same kernel.

    Returns:
        `[m, n]`.
    """
    options = Options("ragged_dot", preferred_element_type, precision, plan, backend, out_sharding)
    _refuse_offset(options.name, group_offset)
    if bias is None and activation is None:
        return _ragged(options, _ROWS, lhs, rhs, group_sizes)
    functions = epilogues.Functions(activation)
    fused, arguments = epilogues.trace(options, functions, (lhs, rhs), bias, ())
    return _fused(options, fused, bias is not None, lhs, rhs, group_sizes, arguments)


@_primitive.jit(static=3)
def _fused(
    options: Options, fused: Fused, has_bias: bool, lhs: Any, rhs: Any, sizes: Any, arguments: Any
) -> jax.Array:
    lhs, rhs, *arguments = calls.arrays(options.name, lhs, rhs, *arguments)
    sizes, (m, n, k, g) = groups.sizes_of(options.name, sizes), range(4)
    if lhs.ndim != 2 or sizes.ndim != 1 or rhs.shape[:-1] != (*sizes.shape, lhs.shape[1]):
        raise TypeError(
            f"ragged_dot: lhs, rhs and group_sizes have shapes {lhs.shape}, {rhs.shape} and "
            f"{sizes.shape}; give [m, k], [g, k, n] and [g]."
        )
    if has_bias and arguments[0].shape not in (rhs.shape[::2], rhs.shape[2:]):
        raise TypeError(
            f"ragged_dot: bias has shape {arguments[0].shape}; for rhs of {rhs.shape} give "
            f"{rhs.shape[::2]}, a row for each group, or {rhs.shape[2:]}."
        )
    signature = Signature(((m, k), (g, k, n), (g,)), ((m, n),), frozenset({g}))
    return epilogues.contract(
        options, signature, fused, [lhs, rhs], arguments, sizes, ragged=m, frame=(g, n)
    )


def ragged_dot_general(
    lhs: Factor,
    rhs: Factor,
    group_sizes: ArrayLike,
    ragged_dot_dimension_numbers: lax.RaggedDotDimensionNumbers,
    precision: lax.PrecisionLike = None,
    preferred_element_type: DTypeLike | None = None,
    group_offset: None = None,
    out_sharding: Any = None,
    *,
    plan: MatmulPlan | None = None,
    backend: Backend | None = None,
) -> jax.Array:
    """`lax.ragged_dot_general`, whose ragged axis may be kept, contracted or a batch.

    Sizes are read as in `ragged_dot`. If they have leading axes, a kernel runs for each index.
    """
    name = "ragged_dot_general"
    options = Options(name, preferred_element_type, precision, plan, backend, out_sharding)
    _refuse_offset(name, group_offset)
    if not isinstance(ragged_dot_dimension_numbers, lax.RaggedDotDimensionNumbers):
        raise TypeError(
            f"{name}: got {ragged_dot_dimension_numbers!r} for the dimension numbers; "
            "give a lax.RaggedDotDimensionNumbers."
        )
    return _ragged(options, ragged_dot_dimension_numbers, lhs, rhs, group_sizes)


def _refuse_offset(call: str, offset: Any) -> None:
    if offset is not None:
        raise NotImplementedError(
            f"{call}: group_offset is not implemented, here or in lax; slice the operands instead."
        )


@_primitive.jit(static=2)
def _ragged(options: Options, numbers: Any, lhs: Any, rhs: Any, sizes: Any) -> jax.Array:
    call = options.name
    lhs, rhs = calls.arrays(call, lhs, rhs)
    options, sizes = general.mixing(options, lhs, rhs), groups.sizes_of(call, sizes)
    if call == "ragged_dot" and (lhs.ndim, rhs.ndim, sizes.ndim) != (2, 3, 1):
        raise TypeError(
            f"{call}: lhs, rhs and group_sizes have shapes {lhs.shape}, {rhs.shape} and "
            f"{sizes.shape}; give [m, k], [g, k, n] and [g], or use ragged_dot_general."
        )
    dense = general.signature_of(call, numbers.dot_dimension_numbers, lhs, rhs)
    try:
        types = (jax.ShapeDtypeStruct(x.shape, jnp.float32) for x in (lhs, rhs))
        with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ())):
            jax.eval_shape(
                lambda a, b, sizes: lax.ragged_dot_general(a, b, sizes, numbers),
                *types,
                _plain(sizes),
            )
    except TypeError as error:
        raise TypeError(
            f"{call}: lhs, rhs and group_sizes have shapes {lhs.shape}, {rhs.shape} and "
            f"{sizes.shape}: {error}"
        ) from None
    (a, b), (out,), (ragged,) = dense.inputs, dense.outputs, numbers.lhs_ragged_dimensions
    contracted, batch = (dims[0] for dims in numbers.dot_dimension_numbers)
    if ragged in batch:  # As in `lax`, groups of batches change nothing.
        return calls.contract(options, dense, lhs, rhs)
    if ragged in contracted:
        group, inner = lhs.ndim + rhs.ndim, contracted
        out = (group, *out)
    else:
        group, inner = b[numbers.rhs_group_dimensions[0]], [x for x in a if x not in b]
        out = tuple(label for label in out if label != group)
    outer = (*batch, *inner[: inner.index(ragged)]) if sizes.ndim > 1 else ()
    return _over(outer, options, (a, b, out), (ragged, group), lhs, rhs, sizes)


def _plain(x: jax.Array) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(x.shape, x.dtype)


@_primitive.jit(static=4)
def _over(outer: Any, options: Options, labels: Any, pair: tuple[int, int], *arrays: Any) -> Any:
    """The product, for sizes whose leading axes have the labels `outer`."""
    if not outer:
        signature = Signature((*labels[:2], pair[1:]), labels[2:], frozenset(pair[1:]))
        return calls.contract(options, signature, *arrays, ragged=pair[0])
    a, b, out = (own.index(outer[0]) if outer[0] in own else None for own in labels)
    rest = tuple(tuple(label for label in own if label != outer[0]) for own in labels)
    inner = dataclasses.replace(options, out_sharding=None)
    arrays = tuple(
        x if not dim else _operands.dense(x) for x, dim in zip(arrays, (a, b, 0), strict=True)
    )
    each = jax.vmap(lambda *xs: _over(outer[1:], inner, rest, pair, *xs), (a, b, 0), out or 0)
    result = each(*arrays) if out is not None else each(*arrays).sum(0)
    return result if options.out_sharding is None else jax.reshard(result, options.out_sharding)
