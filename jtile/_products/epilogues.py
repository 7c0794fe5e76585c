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
from jtile._operands import is_quantized
from jtile._operations import Labels, Signature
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

    @property
    def given(self) -> list[Function]:
        return [f for f in (self.activation, self.epilogue, *self.reads) if f is not None]


@dataclasses.dataclass(frozen=True)
class Fused:
    """Traced functions, and the dtype that the same expression would have in `jnp`."""

    epilogue: Elementwise | None
    reads: tuple[Elementwise | None, Elementwise | None]
    dtype: np.dtype

    def require_supported(self, options: Options) -> None:
        if _backends.resolve(options.name, options.backend) != "xla":
            for function in filter(None, (self.epilogue, *self.reads)):
                function.require_supported(options.name)


# Only JAX's own functions are remembered: a user's may read state that has changed since.
_remembered: dict[Any, Fused] = {}


def trace(
    options: Options, functions: Functions, factors: Sequence[Any], bias: Any, args: Sequence[Any]
) -> tuple[Fused, tuple[Any, ...]]:
    """The traced functions, and their arguments: the bias, `args`, and closed-over scalars."""
    call = options.name
    if not isinstance(args, list | tuple) or (args and functions.epilogue is None):
        raise TypeError(
            f"{call}: epilogue_args are the arrays that an epilogue takes after the product; "
            "give them as a tuple, and give epilogue= too."
        )
    arguments = (*args,) if bias is None else (bias, *args)
    if any(map(is_quantized, arguments)) or any(
        read and is_quantized(x) for read, x in zip(functions.reads, factors, strict=False)
    ):
        raise TypeError(
            f"{call}: a quantised array can be a factor, but no bias, epilogue argument or "
            "argument of a read function; dequantize it."
        )
    types = [_type_of(call, x) for x in (*factors, *arguments)]
    if any(map(is_quantized, factors)):
        product = calls.result_type(
            *(x if is_quantized(x) else t for x, t in zip(factors, types, strict=False))
        )
        types[: len(factors)] = [
            t if read else t.update(dtype=product)
            for t, read in zip(types[: len(factors)], (*functions.reads, None), strict=False)
        ]
    place = _elementwise.Place.of(types)
    scalars = tuple(jax.ShapeDtypeStruct((), t.dtype, weak_type=t.weak_type) for t in types)
    context = place, jax.sharding.get_abstract_mesh(), jax.dtypes.canonicalize_dtype(float)
    key = functions, scalars, len(factors), bias is None, context
    is_pure = all(map(_is_jax_function, functions.given))
    if is_pure and key in _remembered:
        return _remembered[key], arguments
    fused, closure = _trace(call, functions, scalars, len(factors), bias is not None, place)
    if is_pure and not closure and len(_remembered) < _MAX_REMEMBERED:
        _remembered[key] = fused
    return fused, (*arguments, *closure)


def _type_of(call: str, x: Any) -> Any:
    if is_quantized(x):
        return jax.typeof(jax.tree.leaves(x)[0]).update(dtype=x.dtype)
    return jax.typeof(x if isinstance(x, jax.Array) else calls.arrays(call, x)[0])


def _is_jax_function(function: Function) -> bool:
    public = (jax.nn, jnp, jax.lax)
    return any(vars(home).get(getattr(function, "__name__", "")) is function for home in public)


def _is_fp8(dtype: np.dtype) -> bool:
    return dtype.itemsize == 1 and jnp.issubdtype(dtype, jnp.floating)


def _summed_in(product: np.dtype) -> np.dtype:
    """The dtype in which an epilogue sees the sums."""
    if product.itemsize > 4 or product == np.bool:
        return product
    if jnp.issubdtype(product, jnp.inexact):
        return np.dtype(np.float32)
    return np.dtype(np.uint32 if product in (np.uint16, np.uint32) else np.int32)


def _trace(
    call: str,
    functions: Functions,
    scalars: Sequence[Any],
    factors: int,
    has_bias: bool,
    place: _elementwise.Place,
) -> tuple[Fused, list[jax.Array]]:
    for function in functions.given:
        if not callable(function):
            raise TypeError(
                f"{call}: {function!r} is not a function; give one such as jax.nn.gelu."
            )

    def finish(y: jax.Array, *rest: jax.Array) -> jax.Array:
        if y.dtype.itemsize > 1:  # fp8 mixes with no other dtype, so it joins the sums in theirs.
            rest = tuple(
                x.astype(y.dtype) if _is_fp8(x.dtype) and _is_fp8(product) else x for x in rest
            )
        ups, rest = rest[: factors - 2], rest[factors - 2 :]
        y = y + rest[0] if has_bias else y
        y = functions.activation(y) if functions.activation else y
        y = y * ups[0] if ups else y
        return functions.epilogue(y, *rest[has_bias:]) if functions.epilogue else y

    a, b = (_read(call, f, x.dtype, place) for f, x in zip(functions.reads, scalars, strict=False))
    product, rest = jnp.result_type(*scalars[:factors]), scalars[factors:]
    if not (functions.activation or functions.epilogue or has_bias or factors > 2):
        return Fused(None, (a, b), product), []
    # A Python number takes 64 bits only if the sums do.
    with jax.enable_x64(product.itemsize > 4):
        dtypes = [jax.dtypes.canonicalize_dtype(x.dtype) if x.weak_type else x.dtype for x in rest]
    with jax.numpy_dtype_promotion("standard"):
        sums = [_summed_in(product)] * (factors - 1)
        epilogue, closure = _elementwise.trace(call, finish, sums + dtypes, place)
    plain = jax.eval_shape(
        lambda *xs: finish(*xs), *[jax.ShapeDtypeStruct((), product)] * (factors - 1), *rest
    )
    return Fused(epilogue, (a, b), plain.dtype), closure


def _read(
    call: str, function: Function | None, dtype: np.dtype, place: _elementwise.Place
) -> Elementwise | None:
    if function is None:
        return None

    def rounded(x: jax.Array) -> jax.Array:
        result = jnp.asarray(function(x))
        if jnp.issubdtype(result.dtype, jnp.inexact) and not jnp.issubdtype(dtype, jnp.inexact):
            raise TypeError(
                f"{call}: a read function makes {result.dtype} of {dtype}; "
                "convert that operand first."
            )
        return result.astype(dtype)

    read, closure = _elementwise.trace(call, rounded, [dtype], place)
    if closure:
        raise ValueError(
            f"{call}: a read function closes over an array; "
            "scale the product in the epilogue instead."
        )
    return read


def contract(
    options: Options,
    signature: Signature,
    fused: Fused,
    factors: Sequence[jax.Array],
    arguments: Sequence[Any],
    *group_sizes: jax.Array,
    ragged: int | None = None,
    frame: Labels | None = None,
) -> jax.Array:
    """The product of `factors` that `signature` labels.

    `arguments` broadcast to its result, or over the labels of `frame`.
    """
    if fused.epilogue is None:
        fused.require_supported(options)
        return calls.contract(options, signature, *factors, reads=fused.reads)
    operation, operands = fusion(
        options, signature, fused, factors, arguments, *group_sizes, ragged=ragged, frame=frame
    )
    return options.apply(operation, *operands)


def fusion(
    options: Options,
    signature: Signature,
    fused: Fused,
    factors: Sequence[jax.Array],
    arguments: Sequence[Any],
    *group_sizes: jax.Array,
    ragged: int | None = None,
    frame: Labels | None = None,
) -> tuple[Fusion, list[Any]]:
    """The operation and operands of `contract`, where there is an epilogue."""
    assert fused.epilogue is not None
    fused.require_supported(options)
    (a, b, *group), (out,) = signature.inputs, signature.outputs
    sizes = signature.sizes((*factors[:2], *group_sizes))
    shape, labels, squeezed = tuple(sizes[label] for label in out), [], []
    types = [var.aval.dtype for var in fused.epilogue.jaxpr.invars]
    for x, traced in zip(
        calls.arrays(options.name, *arguments), types[len(factors) - 1 :], strict=True
    ):
        own = (frame or out)[max(0, len(out) - x.ndim) :]
        if x.ndim > len(out) or any(
            n not in (1, sizes[label]) for n, label in zip(x.shape, own, strict=True)
        ):
            raise ValueError(
                f"{options.name}: a bias or epilogue argument has shape {x.shape}; it must "
                f"broadcast to the result's {shape}. Give one value for each row as [m, 1]."
            )
        labels.append(tuple(label for n, label in zip(x.shape, own, strict=True) if n != 1))
        squeezed.append(x.squeeze().astype(traced))
    dtype, product = options.result_dtype(fused.dtype), calls.result_type(*factors)
    is_narrow = product == dtype == jnp.bfloat16  # Sums that were kept as float16 could overflow.
    operation = Fusion(
        options.name,
        Signature((a, *[b] * (len(factors) - 1), *labels, *group), (out,), signature.whole),
        (dtype,),
        options.canonical_precision(),
        options.plan,
        fused.reads,
        ragged,
        weights=len(factors) - 1,
        epilogue=fused.epilogue,
        kept=product if is_narrow else types[0],
    )
    return operation, [*calls.promoted(*factors), *squeezed, *group_sizes]
