"""`quantize`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.core
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

from jtile import _backends, _elementwise, _primitive
from jtile._backends import Backend
from jtile._operations import Signature, own_arithmetic
from jtile._products import calls
from jtile._quantized import conversions
from jtile._quantized.array import QuantizedArray
from jtile._quantized.formats import BlockLike
from jtile._quantized.schemes import Scheme, require_integers, scheme_of
from jtile._quantizing.operation import Quantize, is_served
from jtile._reductions import launches

_LEAST = 2**20  # Elements. Fewer would leave most SMs without a tile.


def quantize(
    x: ArrayLike,
    format: str,
    *,
    block: BlockLike = None,
    axis: int | Sequence[int] = -2,
    zero_point: bool = False,
    prologue: Callable[..., Any] | Sequence[Callable[..., Any]] | None = None,
    prologue_args: Sequence[ArrayLike] = (),
    backend: Backend | None = None,
) -> Any:
    """Rounds `x` to the nearest codes of a format, scaled to the largest magnitude in each block.

    No gradient flows to `x`. A block that holds an infinity or a NaN comes back as NaN.

    Args:
        x: A floating array.
        format: "int8", "int4", "int2", "nf4", "fp8_e4m3", "fp8_e5m2", "mxfp8", "mxfp4" or "nvfp4".
        block: How many elements along `axis` share a scale: None for all of them, or for the block
            that the format defines. A tuple gives the extents along the last axes, so that
            `(None, None)` is one scale for each matrix.
        axis: The axis that products will contract: -2 for weights `[k, n]`, -1 for activations.
            Several give a tuple, with an array for each, from one reading of `x`.
        zero_point: For the int formats: fits each block's own range, and not one around zero.
        prologue: An elementwise function. `prologue(x, *prologue_args)` is computed in float32,
            and quantised in place of `x`. Several give a tuple, with the result of each.
        prologue_args: Arrays that broadcast to `x`.
        backend: See `use_backend`. What no kernel serves is plain JAX on every backend.

    Returns:
        A `QuantizedArray` that stands for the dtype of `x`, or tuples of them.
    """
    if isinstance(x, QuantizedArray):
        raise TypeError("quantize: the array is already quantised; dequantize it first.")
    x, backend = jnp.asarray(x), _backends.resolve("quantize", backend)
    axes: Any = axis if isinstance(axis, Sequence) and axis else [axis]
    schemes = tuple(scheme_of("quantize", format, block, a, x.shape, x.dtype) for a in axes)
    if zero_point:
        require_integers("quantize", format)
    functions: Any = prologue if isinstance(prologue, Sequence) and prologue else [prologue]
    if not isinstance(prologue_args, Sequence) or (prologue is None and len(prologue_args)):
        raise TypeError("quantize: give prologue_args as a tuple, and only with a prologue.")
    arrays = [x, *(_argument(each, x) for each in calls.plain("quantize", *prologue_args))]
    with own_arithmetic():
        traced, arrays = _traced(functions, arrays)
        if not zero_point and _is_for_kernel(backend, traced, schemes, arrays):
            made = iter(_quantize(backend, traced, schemes, *arrays))
        else:
            # The functions as given, since the traced ones leave out `shard_map`'s types.
            wide = [a.astype(launches.widened(a.dtype)) for a in arrays[: 1 + len(prologue_args)]]
            values = [
                lax.stop_gradient(_elementwise.mapped(f, wide)) if f else x for f in functions
            ]
            made = (conversions.locally(v, s, bool(zero_point)) for v in values for s in schemes)
        each = [tuple(next(made) for _ in axes) if axes is axis else next(made) for _ in functions]
    return tuple(each) if functions is prologue else each[0]


def _argument(given: jax.Array, x: jax.Array) -> jax.Array:
    pairs = zip(given.shape[::-1], x.shape[::-1], strict=False)
    if given.ndim > x.ndim or any(own not in (1, size) for own, size in pairs):
        raise ValueError(
            f"quantize: x has shape {x.shape} and one of prologue_args has shape {given.shape}; "
            "give arrays that broadcast to x."
        )
    return given


def _traced(functions: Sequence[Any], arrays: list[jax.Array]) -> Any:
    """The functions, and their arguments: the arrays, and then any scalars closed over."""
    if not all(map(callable, functions)) and list(functions) != [None]:
        raise TypeError(f"quantize: prologue is {functions!r}; give a function, or several.")
    place = _elementwise.Place.of(list(map(jax.typeof, arrays)))
    dtypes = [launches.widened(x.dtype) for x in arrays]
    each = [_elementwise.trace("quantize", f or jnp.positive, dtypes, place) for f in functions]
    traced, closures = zip(*each, strict=True)
    if len(functions) > 1 and any(closures):
        raise TypeError(
            "quantize: one of several prologues closes over an array; pass that in prologue_args."
        )
    return traced, [lax.stop_gradient(x) for x in (*arrays, *closures[0])]


def _is_for_kernel(backend: Any, functions: Any, schemes: Sequence[Scheme], arrays: Any) -> bool:
    x = arrays[0]
    if backend in ("xla", "tpu") or x.ndim < 2 or launches.unserved(arrays):
        return False
    if not all(map(is_served, schemes)) or not all(f.is_supported for f in functions):
        return False
    if not isinstance(x, jax.core.Tracer) and len(x.sharding.device_set) > 1:
        return False
    # For whole rows alone, the kernel takes two passes where XLA takes one.
    is_rows = len(schemes) == 1 and schemes[0].block == (None,)
    return backend is not None or (x.size >= _LEAST and min(x.shape[-2:]) >= 64 and not is_rows)


@_primitive.jit(static=3)
def _quantize(backend: Any, functions: Any, schemes: Any, *arrays: jax.Array) -> Sequence[Any]:
    x, arrays = arrays[0], tuple(lax.broadcast_to_rank(a, arrays[0].ndim) for a in arrays)
    inputs = tuple(
        tuple(dim + x.ndim * (n != x.shape[dim]) for dim, n in enumerate(a.shape)) for a in arrays
    )
    count, sharding = len(functions) * len(schemes), jax.typeof(x).sharding
    signature = Signature(inputs, inputs[:1] * count, frozenset(range(x.ndim, 2 * x.ndim)))
    each = tuple(f for f in functions for _ in schemes)
    operation = Quantize(signature, each, schemes * len(functions))
    specs = [sharding.spec] * count if sharding.mesh.explicit_axes else None
    return _primitive.apply(backend, operation, *arrays, out_specs=specs)
