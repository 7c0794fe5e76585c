"""The elementwise primitives that kernels may use, on every target."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

import jax.numpy as jnp
from jax.extend import core

from pallas_kernels.targets import ir

# Primitives that only call other code, and the parameter that holds it.
CALLS = {
    "jit": "jaxpr",
    "closed_call": "call_jaxpr",
    "custom_jvp_call": "call_jaxpr",
    "custom_vjp_call": "call_jaxpr",
    "remat2": "jaxpr",
}

IDENTITIES = frozenset({"copy", "pvary", "reshard", "stop_gradient"})
# fmt: off
# Those that Mosaic GPU has no rule for; and its fast sine and cosine are wrong for large angles.
LIBRARY = frozenset({
    "acos", "acosh", "asin", "asinh", "atan", "atanh", "cbrt", "ceil", "cos", "cosh", "erfc",
    "expm1", "floor", "log1p", "pow", "sin", "sinh", "tan",
})
PRIMITIVES = IDENTITIES | LIBRARY | {
    "abs", "add", "add_any", "and", "atan2", "bitcast_convert_type", "clamp",
    "convert_element_type", "div", "eq", "erf", "exp", "exp2", "ge", "gt", "integer_pow",
    "is_finite", "le", "log", "log2", "logistic", "lt", "max", "min", "mul", "ne", "neg", "not",
    "one_minus_square", "or", "rem", "round", "rsqrt", "select_n", "shift_left",
    "shift_right_arithmetic", "shift_right_logical", "sign", "sqrt", "square", "sub", "tanh",
    "xor",
}
_MIXING = (  # How the names of primitives that move values between elements begin.
    "reduce", "arg", "cum", "sort", "rev", "transpose", "slice", "dynamic", "gather", "dot",
    "top_k", "concatenate", "split",
)
# fmt: on


def is_supported(equation: core.JaxprEqn) -> bool:
    if equation.primitive.name == "rem":  # Mosaic GPU has none for floats.
        return jnp.issubdtype(_results(equation)[0].dtype, jnp.integer)
    if equation.primitive.name == "bitcast_convert_type":  # Between widths, it changes the shape.
        return ir.shape_of(equation.invars[0]) == ir.shape_of(equation.outvars[0])
    return equation.primitive.name in PRIMITIVES


def _results(equation: core.JaxprEqn) -> list[Any]:
    return [out.aval for out in equation.outvars]


def require_supported(call: str, code: ir.Code, also: Collection[core.Primitive] = ()) -> None:
    """Refuses code, traced on scalars, that is not made of `PRIMITIVES` and those `also` named."""
    for equation in code.equations:
        name, is_known = equation.primitive.name, equation.primitive in also
        if name in CALLS:
            for jaxpr in core.jaxprs_in_params(equation.params):
                require_supported(call, ir.Code.of(jaxpr), also)
        elif not (is_known or is_supported(equation)) or any(x.shape for x in _results(equation)):
            raise NotImplementedError(
                f"{call}: the function uses the primitive {name!r}, which cannot run elementwise "
                "inside a kernel; apply that part outside it."
            )


def mixing_primitive(code: ir.Code) -> str | None:
    """In code that was traced on arrays, a primitive that moves values between their elements."""
    for equation in code.equations:
        name, inner = equation.primitive.name, list(core.jaxprs_in_params(equation.params))
        if name in CALLS and (found := mixing_primitive(ir.Code.of(inner[0]))):
            return found
        if name.startswith(_MIXING) and name != "reduce_precision":
            return name
    return None
