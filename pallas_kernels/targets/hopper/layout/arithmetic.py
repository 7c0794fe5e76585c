"""Elementwise arithmetic in registers, in every dtype: what Mosaic lacks is done another way."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.core
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.extend import core

from pallas_kernels.targets import elementwise, evaluator

_NATIVE_TO_16_BITS = {"add", "sub", "mul", "neg", "max", "min"}  # The rest are done in float32.


def scalar(value: Any) -> jax.Array:
    """Mosaic takes no boolean constant, so one is computed."""
    is_constant = not isinstance(value, jax.core.Tracer) and jnp.result_type(value) == np.bool
    return jnp.int32(int(value)) != 0 if is_constant else jnp.asarray(value)


def splat(value: Any, shape: tuple[int, ...], layout: Any) -> jax.Array:
    return plgpu.layout_cast(jnp.broadcast_to(scalar(value), shape), layout)


def select(condition: Any, on_true: jax.Array, on_false: jax.Array) -> jax.Array:
    """`lax.select`, which Mosaic does on 16 bits or more."""
    dtype = on_true.dtype
    if dtype == np.bool:
        return (condition & on_true) | (~condition & on_false)
    if dtype.itemsize > 1:
        return lax.select(condition, on_true, on_false)
    if jnp.issubdtype(dtype, jnp.integer):
        return lax.select(condition, *(x.astype(jnp.int32) for x in (on_true, on_false))).astype(
            dtype
        )
    wide = (lax.bitcast_convert_type(x, jnp.uint8).astype(jnp.int32) for x in (on_true, on_false))
    return lax.bitcast_convert_type(lax.select(condition, *wide).astype(jnp.uint8), dtype)


def _widened(dtype: Any) -> Any:
    return jnp.float32 if jnp.issubdtype(dtype, jnp.floating) else jnp.int32


class Arithmetic(evaluator.Interpreter):
    """Runs elementwise equations on scalars, and on arrays of one shape in one layout."""

    def __init__(self, function: Callable[..., jax.Array], is_fast: bool, layout: Any) -> None:
        """`function` is `Machine.function`. With `is_fast`, some results are approximate."""
        self.function, self.is_fast, self.layout = function, is_fast, layout

    def primitive(self, equation: core.JaxprEqn, args: list[Any]) -> Sequence[Any]:
        aval: Any = equation.outvars[0].aval
        name, dtype = equation.primitive.name, aval.dtype
        shape = max(map(jnp.shape, args))
        args = [x if jnp.ndim(x) else scalar(x) for x in args]
        args = [splat(x, shape, self.layout) if shape and not x.ndim else x for x in args]
        is_fast = self.is_fast and jnp.issubdtype(dtype, jnp.floating)
        if name in elementwise.IDENTITIES:
            return args
        if name in ("max", "min") and dtype == np.bool:
            return [args[0] | args[1] if name == "max" else args[0] & args[1]]
        if name == "is_finite":
            return [jnp.abs(args[0].astype(jnp.float32)) < jnp.inf]
        if name == "integer_pow" and (power := equation.params["y"]) < 2:
            base = args[0].astype(_widened(dtype))
            result = (base == base) | True if not power else base if power == 1 else 1 / base
            return [(result**-power if power < -1 else result).astype(dtype)]
        is_float = jnp.issubdtype(args[-1].dtype, jnp.floating)
        if name == "bitcast_convert_type" and not is_float and jnp.issubdtype(dtype, jnp.integer):
            return [args[0].astype(dtype)]  # Mosaic's bitcast would leave the sign as it was.
        # The exact exp2 is the same instruction, with three more for results below 2**-126.
        approximate = ("div", "logistic") if is_fast else ("exp2",)
        if is_float and name in (*elementwise.LIBRARY, *approximate):
            wide = list(map(self._widen, args))
            result = self.function(name, wide, self.layout if shape else None)
            return [result.astype(dtype)]
        if name == "select_n":
            which, result, *others = args
            for number, case in enumerate(others, 1):
                is_taken = which if which.dtype == bool else which.astype(jnp.int32) >= number
                result = select(is_taken, case, result)
            return [result]
        if name == "convert_element_type" and dtype == np.bool and args[0].dtype != np.bool:
            return [args[0].astype(_widened(args[0].dtype)) != 0]
        is_to_fp8 = dtype.itemsize == 1 and jnp.issubdtype(dtype, jnp.floating)
        if (
            name == "convert_element_type"
            and is_float
            and (args[0].dtype.itemsize == 1 or is_to_fp8)
        ):
            return [self._widen(args[0]).astype(dtype)]  # No instruction does it in one.
        size = args[0].dtype.itemsize
        if "convert" in name or args[0].dtype == np.bool or size == 4:
            return evaluator.bind(equation, args)
        if is_float and size == 2 and name in _NATIVE_TO_16_BITS:
            return evaluator.bind(equation, args)
        if name.startswith("shift_right"):  # The kind of shift says what the new high bits are.
            args[0] = args[0].astype(f"{'u' if 'logical' in name else 'i'}{size}")
        (result,) = evaluator.bind(equation, list(map(self._widen, args)))
        if result.dtype == np.int32:
            # Else LLVM narrows it to add.s16x2, which ptxas gets wrong if one half goes unused.
            result = self.function("opaque", [result], self.layout if shape else None)
        return [result.astype(dtype)]

    def _widen(self, value: jax.Array) -> jax.Array:
        """To 32 bits. Mosaic converts fp8 only in arrays."""
        if not value.ndim and value.dtype.itemsize == 1 and _widened(value.dtype) == jnp.float32:
            return self.function("widen", [value], None)
        return value.astype(_widened(value.dtype))
