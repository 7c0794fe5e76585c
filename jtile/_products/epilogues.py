"""Turns a product's bias, activation, epilogue and read functions into an operation."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jtile import _backends, _elementwise
from jtile._elementwise import Elementwise
from jtile._operations import Signature
from jtile._products import calls
from jtile._products.calls import Options
from jtile._products.fusion import Fusion

type Function = Callable[..., Any]

_MAX_REMEMBERED = 256


@dataclasses.dataclass(frozen=True)
class Functions:
    activation: Function | None = None
    epilogue: Function | None = None
    reads: tuple[Function | None, Function | None] = (None, None)


@dataclasses.dataclass(frozen=True)
class Fused:
    """Traced functions, and the dtype that the same expression would have in `jnp`."""

    epilogue: Elementwise | None
    reads: tuple[Elementwise | None, Elementwise | None]
    dtype: np.dtype


# As under `jax.jit`, a function is traced once for each type of its arguments.
_remembered: dict[Any, Fused] = {}


def trace(
    options: Options, functions: Functions, factors: Sequence[Any], bias: Any, args: Sequence[Any]
) -> tuple[Fused, tuple[Any, ...]]:
    """The traced functions, and their arguments: the bias, `args`, and any scalars they close over."""
    call = options.name
    if not isinstance(args, list | tuple) or (args and functions.epilogue is None):
        raise TypeError(
            f"{call}: epilogue_args must be a tuple of the arrays that epilogue takes after the product."
        )
    arguments = (*args,) if bias is None else (bias, *args)
    types = [
        jax.typeof(x if isinstance(x, jax.Array) else calls.arrays(call, x)[0])
        for x in (*factors, *arguments)
    ]
    varying = frozenset().union(*(type_.manual_axis_type.varying for type_ in types))
    scalars = tuple(jax.ShapeDtypeStruct((), t.dtype, weak_type=t.weak_type) for t in types)
    context = varying, jax.sharding.get_abstract_mesh(), jax.config.jax_enable_x64  # pyright: ignore
    key = functions, scalars, len(factors), bias is None, context
    fused, closure = _remembered.get(key), []
    if fused is None:
        fused, closure = _trace(call, functions, scalars, len(factors), bias is not None, varying)
        if len(_remembered) >= _MAX_REMEMBERED:
            _remembered.clear()
        if not closure:
            _remembered[key] = fused
    return fused, (*arguments, *closure)


def _trace(
    call: str,
    functions: Functions,
    scalars: Sequence[Any],
    factors: int,
    has_bias: bool,
    varying: frozenset[Any],
) -> tuple[Fused, list[jax.Array]]:
    for function in (functions.activation, functions.epilogue, *functions.reads):
        if function is not None and not callable(function):
            raise TypeError(
                f"{call}: {function!r} is not a function; give one such as jax.nn.gelu."
            )

    def finish(y: jax.Array, *rest: jax.Array) -> jax.Array:
        ups, rest = rest[: factors - 2], rest[factors - 2 :]
        y = y + rest[0] if has_bias else y
        y = functions.activation(y) if functions.activation else y
        y = y * ups[0] if ups else y
        return functions.epilogue(y, *rest[has_bias:]) if functions.epilogue else y

    a, b = (
        _read(call, f, x.dtype, varying) for f, x in zip(functions.reads, scalars, strict=False)
    )
    product, rest = jnp.result_type(*scalars[:factors]), scalars[factors:]
    if not (functions.activation or functions.epilogue or has_bias or factors > 2):
        return Fused(None, (a, b), product), []
    wide = jnp.float32 if jnp.issubdtype(product, jnp.inexact) else jnp.int32
    sums = np.dtype(product if product.itemsize > 4 else wide)
    epilogue, closure = _elementwise.trace(
        call, finish, [sums] * (factors - 1) + [x.dtype for x in rest], varying
    )
    plain = jax.eval_shape(
        lambda *xs: finish(*xs), *[jax.ShapeDtypeStruct((), product)] * (factors - 1), *rest
    )
    return Fused(epilogue, (a, b), plain.dtype), closure


def _read(
    call: str, function: Function | None, dtype: np.dtype, varying: frozenset[Any]
) -> Elementwise | None:
    if function is None:
        return None

    def rounded(x: jax.Array) -> jax.Array:
        result = jnp.asarray(function(x))
        if jnp.issubdtype(result.dtype, jnp.inexact) and not jnp.issubdtype(dtype, jnp.inexact):
            raise TypeError(
                f"{call}: a read function makes {result.dtype} of {dtype}; convert that operand first."
            )
        return result.astype(dtype)

    read, closure = _elementwise.trace(call, rounded, [dtype], varying)
    if closure:
        raise ValueError(
            f"{call}: a read function closes over an array; scale the product in the epilogue instead."
        )
    return read


def contract(
    options: Options,
    signature: Signature,
    fused: Fused,
    factors: Sequence[jax.Array],
    arguments: Sequence[Any],
) -> jax.Array:
    """The product of `factors` that `signature` labels, with `arguments` broadcast to its result."""
    if _backends.resolve(options.name, options.backend) != "xla":
        for function in filter(None, (fused.epilogue, *fused.reads)):
            function.require_supported(options.name)
    if fused.epilogue is None:
        return calls.contract(options, signature, *factors, reads=fused.reads)
    (a, b), (out,), sizes = signature.inputs, signature.outputs, signature.sizes(factors[:2])
    shape, labels, squeezed = tuple(sizes[label] for label in out), [], []
    for x in calls.arrays(options.name, *arguments):
        own = out[max(0, len(out) - x.ndim) :]
        if x.ndim > len(out) or any(
            n not in (1, sizes[label]) for n, label in zip(x.shape, own, strict=True)
        ):
            raise ValueError(
                f"{options.name}: a bias or epilogue argument has shape {x.shape}; it must broadcast "
                f"to the result's {shape}. Give one value for each row as [m, 1]."
            )
        labels.append(tuple(label for n, label in zip(x.shape, own, strict=True) if n != 1))
        squeezed.append(x.squeeze())
    dtype, sums = options.result_dtype(fused.dtype), fused.epilogue.jaxpr.invars[0].aval.dtype
    product = jnp.result_type(*factors)
    is_narrow = product.itemsize == dtype.itemsize == 2 and jnp.issubdtype(product, jnp.floating)
    operation = Fusion(
        options.name,
        Signature((a, *[b] * (len(factors) - 1), *labels), (out,)),
        (dtype,),
        options.canonical_precision(),
        options.plan,
        fused.reads,
        weights=len(factors) - 1,
        epilogue=fused.epilogue,
        kept=product if is_narrow else sums,
    )
    return options.apply(operation, *calls.promoted(*factors), *squeezed)
