"""Linear layers and MLPs whose products are all in fp8, with scales taken as the operands arrive.

Each operand enters two products, which contract different axes. One kernel writes it both ways,
and computes the activation or its derivative on the way.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

import jtile
from jtile.nn._axes import joined, spec_of, split, varying_alike

type Recipe = bool | Literal["block"]
type Layer = tuple[jax.Array, jax.Array | None]  # A kernel and its bias.

_BACK = lax.RaggedDotDimensionNumbers((((1,), (2,)), ((), ())), [0], [0])
_ACROSS = lax.RaggedDotDimensionNumbers((((0,), (0,)), ((), ())), [0], [])


def checked(call: str, fp8: Any) -> Recipe:
    if isinstance(fp8, str) and fp8 != "block":
        raise ValueError(f"{call}: fp8 is {fp8!r}; give False, True or 'block'.")
    return fp8


@dataclasses.dataclass(frozen=True)
class Network:
    """One linear layer, or an MLP: `last(activation(first(x), ...))`, for one or two firsts."""

    recipe: Recipe
    activation: Callable[..., Any] | None = None
    precision: Any = None
    out_dtype: Any = None
    out_sharding: Any = None

    def __call__(self, x: jax.Array, layers: Sequence[Layer], sizes: Any = None) -> jax.Array:
        """With `sizes`, each layer has a matrix for each of those groups of rows."""
        # Under `shard_map`, the transposes of these casts sum the gradients across devices.
        x, layers, sizes = varying_alike(jnp.asarray(x), list(layers), sizes)
        specs = tuple(map(spec_of, jax.tree.leaves((x, layers))))
        return _apply(self, specs, x, layers, sizes)

    def quantized(
        self, kind: str, x: jax.Array, axes: Any, *more: Any, prologue: Any = None
    ) -> Any:
        block = None if self.recipe != "block" else (128, 128) if kind == "weights" else 128
        # With a scale for every 128, gradients too can spend their bits on precision.
        format = "fp8_e5m2" if kind == "gradient" and block is None else "fp8_e4m3"
        options: Any = {"block": block, "axis": axes, "prologue": prologue, "prologue_args": more}
        return jtile.quantize(_once_differentiable(x), format, **options)

    def forward(self, x: jax.Array, layers: Sequence[Layer], sizes: Any, axes: Any) -> Any:
        """The result, and what the backward pass needs. `axes` are those to quantise rows along."""

        def through(rows: Any, layer: Layer, out_dtype: Any = None, **placed: Any) -> jax.Array:
            # Rows along -1 meet weights along -2, and the backward pass has it the other way.
            w, *turned = self.quantized("weights", layer[0], [-3 - axis for axis in axes])
            if turned:
                kept.append(_Saved(rows[1], turned[0], layer[1]))
            options = {"bias": layer[1], "precision": self.precision, **placed}
            if sizes is not None:
                return jtile.ragged_dot(rows[0], w, sizes, **options)
            return jtile.matmul(rows[0], w, out_dtype=out_dtype, **options)

        kept, rows = [], self.quantized("input", x, axes)
        if branches := [through(rows, layer) for layer in layers[:-1]]:
            rows = self.quantized(
                "input", branches[0], axes, *branches[1:], prologue=self.activation
            )
        out = through(rows, layers[-1], self.out_dtype, out_sharding=self.out_sharding)
        return out, (kept, branches, sizes)

    def slopes(self, count: int) -> list[Callable[..., Any]]:
        """Each branch's gradient, as a function of the activation's gradient and all branches."""

        def slope(number: int, dy: jax.Array, *branches: jax.Array) -> jax.Array:
            y, pull_back = jax.vjp(self.activation or jnp.positive, *branches)
            return pull_back(dy.astype(y.dtype))[number]

        return [functools.partial(slope, number) for number in range(count)]


def can_fuse(activation: Callable[..., Any], branches: int) -> bool:
    """Whether it is elementwise and pure. Any other activation can still run between two layers."""
    slopes = Network(True, activation).slopes(branches)
    options: Any = {"prologue": 2 * slopes, "backend": "xla"}  # Several may close over no array.
    try:
        jax.eval_shape(
            lambda x: jtile.quantize(x, "int8", prologue_args=[x] * branches, **options),
            jax.ShapeDtypeStruct((1, 1), jnp.float32),
        )
    except Exception:  # The activation is the user's, so it may raise anything.
        return False
    return True


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _apply(network: Network, specs: Any, x: Any, layers: Any, sizes: Any) -> jax.Array:
    return network.forward(x, layers, sizes, [-1])[0]


def _forward(network: Network, specs: Any, x: Any, layers: Any, sizes: Any) -> Any:
    """Tokens are made one axis, which the weights' gradient contracts."""
    flat, wanted = joined(x, x.ndim - 1, 1), network.out_sharding
    if wanted is not None:
        last = (*getattr(wanted, "spec", wanted), *[None] * x.ndim)[x.ndim - 1]
        tokens, *_ = spec_of(flat) or [None]
        is_free = set(jax.tree.leaves(last)).isdisjoint(jax.tree.leaves(tokens))
        network = dataclasses.replace(
            network, out_sharding=jax.P(tokens if is_free else None, last)
        )
    out, residuals = network.forward(flat, layers, sizes, [-1, -2])
    return split(out, x.shape[:-1], specs[0], wanted), residuals


class _Saved(NamedTuple):
    """A layer's input and kernel, quantised for the backward pass, and its bias."""

    x: Any
    kernel: Any
    bias: jax.Array | None


def _backward(network: Network, specs: Any, residuals: Any, dy: jax.Array) -> Any:
    """`specs` are the shardings of the input, and then of each kernel and bias."""
    ((*firsts, last), branches, sizes), tokens = residuals, dy.shape[:-1]
    x_spec, rest = specs[0], iter(specs[1:])
    *first_specs, last_specs = (
        (next(rest), None if layer.bias is None else next(rest)) for layer in (*firsts, last)
    )
    flat_spec = None
    if x_spec is not None:  # That of the input with its tokens on one axis.
        *leading, features = x_spec
        flat_spec = jax.P(tuple(jax.tree.leaves(leading)) or None, features)

    def dinput(by_row: Any, layer: _Saved, spec: Any, other: Any = None) -> jax.Array:
        """A layer's input gradient, plus any `other`."""
        if sizes is not None:
            dx = jtile.ragged_dot_general(by_row, layer.kernel, sizes, _BACK, "highest")
            return dx if other is None else dx + other
        options: Any = {"bias": other, "out_dtype": layer.x.dtype, "out_sharding": spec}
        return jtile.matmul(by_row, layer.kernel, transpose_b=True, precision="highest", **options)

    def dparameters(by_column: Any, plain: Callable[[], Any], layer: _Saved, own: Any) -> Any:
        """`plain()` is the cotangent before it was quantised, which only a bias needs."""
        if sizes is not None:
            dw = jtile.ragged_dot_general(layer.x, by_column, sizes, _ACROSS)
        else:
            options: Any = {"out_dtype": layer.kernel.dtype, "out_sharding": own[0]}
            dw = jtile.matmul(layer.x, by_column, transpose_a=True, precision="highest", **options)
        return dw, None if layer.bias is None else _summed(plain(), sizes, layer.bias.dtype, own[1])

    dy = joined(dy, dy.ndim - 1, 1)
    by_row, by_column = network.quantized("gradient", dy, [-1, -2])
    dhidden = dinput(by_row, last, spec_of(branches[0]) if firsts else flat_spec)
    dlast = dparameters(by_column, lambda: dy, last, last_specs)
    if not firsts:  # The last layer's input is the network's.
        return split(dhidden, tokens, x_spec, x_spec), [dlast], None
    slopes = network.slopes(len(firsts))
    dbranches = network.quantized("gradient", dhidden, [-1, -2], *branches, prologue=slopes)
    dx: Any = None
    dfirsts = []
    for n, (by_row, by_column) in enumerate(dbranches):
        plain = functools.partial(slopes[n], *map(jnp.float32, (dhidden, *branches)))
        dx = dinput(by_row, firsts[n], flat_spec, dx)
        dfirsts.append(dparameters(by_column, plain, firsts[n], first_specs[n]))
    return split(dx, tokens, x_spec, x_spec), [*dfirsts, dlast], None


_apply.defvjp(_forward, _backward)


def _summed(dy: jax.Array, sizes: Any, dtype: Any, spec: Any) -> jax.Array:
    """A bias's gradient."""
    if sizes is not None:
        ones = jnp.ones((len(dy), 1), dy.dtype)
        return jtile.ragged_dot_general(ones, dy, sizes, _ACROSS, "highest", dtype)[:, 0]
    total = dy.sum(0, jnp.float32).astype(dtype)
    return total if spec is None else jax.reshard(total, spec)


@jax.custom_jvp
def _once_differentiable(x: jax.Array) -> jax.Array:
    return x


@_once_differentiable.defjvp
def _refuse(*_: Any) -> Any:
    """Only a second derivative comes here, and `jtile.quantize` would make it zero."""
    raise NotImplementedError("A layer in fp8 has no second derivative; use fp8=False for it.")
