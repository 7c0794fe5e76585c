"""Whole steps of models on random weights, in jtile's layers and in stock Flax with cuDNN.

They are timed by the wall clock, since a sum of kernel times hides launch gaps and throttling.
"""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import tabulate
from absl import app, flags
from flax import nnx

import jtile
import jtile.nn
from benchmarks import clock, stock, turns
from examples import adamw

_LAYER: Any = {"param_dtype": jnp.bfloat16}


@dataclasses.dataclass(frozen=True)
class Shape:
    """Llama-3-8B's."""

    width: int = 4096
    hidden: int = 14336
    heads: int = 32
    kv_heads: int = 8


class StockMLP(nnx.Module):
    def __init__(self, width: int, hidden: int, **linear: Any) -> None:
        self.gate, self.up = (nnx.Linear(width, hidden, use_bias=False, **linear) for _ in range(2))
        self.down = nnx.Linear(hidden, width, use_bias=False, **linear)

    def __call__(self, x: jax.Array) -> jax.Array:
        return self.down(jax.nn.silu(self.gate(x)) * self.up(x))


def _rotated(x: jax.Array, positions: jax.Array) -> jax.Array:
    half = x.shape[-1] // 2
    angles = positions[:, None, None] * 500000 ** -(jnp.arange(half) / half)
    (a, b), cos, sin = jnp.split(x, 2, -1), jnp.cos(angles), jnp.sin(angles)
    return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], -1).astype(x.dtype)


class Block(nnx.Module):
    """The same parameters whether `nn` is `jtile.nn` or `nnx`."""

    def __init__(self, nn: Any, shape: Shape, rngs: nnx.Rngs, fp8: Any = False) -> None:
        width, self.size, layer = shape.width, shape.width // shape.heads, {**_LAYER, "rngs": rngs}
        self.before, self.between = nn.RMSNorm(width, **layer), nn.RMSNorm(width, **layer)
        layer |= {"fp8": fp8} if fp8 else {}
        self.q, self.out = (nn.Linear(width, width, use_bias=False, **layer) for _ in range(2))
        self.kv = nn.Linear(width, 2 * shape.kv_heads * self.size, use_bias=False, **layer)
        self.mlp = (StockMLP if nn is nnx else nn.GatedMLP)(width, shape.hidden, **layer)

    def __call__(self, x: jax.Array, positions: jax.Array, attend: Any) -> jax.Array:
        normed = self.before(x)
        q, kv = (each(normed).reshape(*x.shape[:2], -1, self.size) for each in (self.q, self.kv))
        k, v = jnp.split(kv, 2, 2)
        y = self.out(attend(_rotated(q, positions), _rotated(k, positions), v).reshape(x.shape))
        if isinstance(self.between, jtile.nn.RMSNorm):
            normed, x = self.between(y, residual=x)
        else:
            normed = self.between(x := x + y)
        return x + self.mlp(normed)


class Step:
    """A compiled `function(state, *fixed)`, which gives the next state and a result."""

    def __init__(self, function: Callable[..., Any], backend: Any, state: Any, *fixed: Any) -> None:
        with jtile.use_backend(backend):
            self.compiled = jax.jit(function, donate_argnums=0).lower(state, *fixed).compile()
        self.state, self.fixed = state, fixed

    def __call__(self, _: int) -> jax.Array:
        self.state, result = self.compiled(self.state, *self.fixed)
        return result

    @property
    def temporaries(self) -> float:
        sizes: Any = self.compiled.memory_analysis()
        return sizes.temp_size_in_bytes / 1e9


def _training(model: nnx.Module, backend: Any, x: jax.Array, *args: Any) -> Step:
    """Forward, backward to the input and every weight, and a step of gradient descent."""
    graph, weights = nnx.split(model)

    def step(weights: Any, x: jax.Array) -> Any:
        def loss(weights: Any, x: jax.Array) -> jax.Array:
            return jnp.square(nnx.merge(graph, weights)(x, *args).astype(jnp.float32)).mean()

        slopes, back = jax.grad(loss, (0, 1))(weights, x)
        return jax.tree.map(lambda w, slope: w - 1e-3 * slope, weights, slopes), back

    return Step(step, backend, weights, x)


def _tokens(*shape: int) -> jax.Array:
    return jax.random.normal(jax.random.key(1), shape, jnp.bfloat16)


@nnx.jit(static_argnums=(0, 1, 3))
def _block(nn: Any, shape: Shape, seed: int, fp8: Any = False) -> Block:
    return Block(nn, shape, nnx.Rngs(jax.random.key(seed)), fp8)


def dense(shape: Shape, is_ours: bool, fp8: Any = False) -> Step:
    attend = jtile.dot_product_attention if is_ours else stock.cudnn
    block = _block(jtile.nn if is_ours else nnx, shape, 0, is_ours and fp8)
    x, attend = _tokens(2, 4096, shape.width), functools.partial(attend, is_causal=True)
    return _training(block, None, x, jnp.arange(4096), attend)


def mlp(shape: Shape, is_ours: bool, fp8: Any) -> Step:
    """The peer is the same layer of jtile's in bfloat16."""
    options: Any = {"fp8": is_ours and fp8, **_LAYER}
    make = nnx.jit(
        lambda: jtile.nn.GatedMLP(shape.width, shape.hidden, **options, rngs=nnx.Rngs(0))
    )
    return _training(make(), None, _tokens(16384, shape.width))


def experts(shape: Shape, is_ours: bool) -> Step:
    """Mixtral's: 2 of 8. On the xla backend, `MoE` is a sort and three of `lax.ragged_dot`."""
    make = nnx.jit(
        lambda: jtile.nn.MoE(shape.width, shape.hidden, num_experts=8, **_LAYER, rngs=nnx.Rngs(0))
    )
    return _training(make(), None if is_ours else "xla", _tokens(4096, shape.width))


def optimizer(shape: Shape, is_ours: bool) -> Step:
    """The example's kernel on one MLP's weights in float32, against the same in `jnp`."""

    def plain(state: Sequence[jax.Array], g: jax.Array, rate: float, count: jax.Array) -> Any:
        (w, m, v), g = state, g.astype(jnp.float32)
        m, v = adamw.B1 * m + (1 - adamw.B1) * g, adamw.B2 * v + (1 - adamw.B2) * g * g
        move = m / (1 - adamw.B1**count) / (jnp.sqrt(v / (1 - adamw.B2**count)) + adamw.EPSILON)
        return w - rate * (move + adamw.DECAY * w), m, v

    def step(state: Any, gradient: jax.Array, count: jax.Array) -> Any:
        state = (adamw.update if is_ours else plain)(state, gradient, 1e-3, count)
        return state, state[0][0, 0]

    gradient = _tokens(3, shape.width, shape.hidden)
    state = tuple(jnp.zeros_like(gradient, jnp.float32) for _ in range(3))
    return Step(step, None, state, gradient, jnp.float32(1))


STEPS = {
    "dense": ("Llama block, training on 2x4096 tokens", dense, 1.05),
    "dense_fp8": ("the block in fp8", functools.partial(dense, fp8=True), 1.35),
    "dense_block": ("the block in fp8, by blocks", functools.partial(dense, fp8="block"), 1.35),
    "fp8": ("gated MLP in fp8, training on 16384 tokens", functools.partial(mlp, fp8=True), 1.45),
    "block": ("the MLP in fp8, by blocks", functools.partial(mlp, fp8="block"), 1.45),
    "experts": ("8 experts, training on 4096 tokens", experts, 4.0),
    "adamw": ("AdamW in place, 176 million weights", optimizer, 1.0),
}
_STEPS = flags.DEFINE_multi_enum("step", list(STEPS), list(STEPS), "Steps to run.")
_ROUNDS = flags.DEFINE_integer("rounds", 7, "Turns that each contender takes.", lower_bound=1)
_SECONDS = flags.DEFINE_float("seconds", 0.5, "About how long jtile's turn lasts.", lower_bound=0)
_KERNELS = flags.DEFINE_integer(
    "kernels", 0, "Also lists this many of each step's longest kernels."
)


def _row(name: str, make: Callable[..., Step], floor: float | None) -> dict[str, Any]:
    with turns.compiling():
        steps = {"jtile": make(Shape(), True), "peer": make(Shape(), False)}
        ours, theirs = (step(0).astype(jnp.float32) for step in steps.values())
        error = float(jnp.linalg.norm(ours - theirs) / jnp.linalg.norm(theirs))
    # Roundings add up over layers, and one may send a token to another expert.
    if not error < (0.15 if "fp8" in name else 0.1):
        raise ArithmeticError(f"{name}: the two results differ by {error:.2g} of their norm.")
    with turns.timing():
        calls = math.ceil(1e6 * _SECONDS.value / clock.on_the_wall(steps["jtile"], 1))
        times = clock.race(steps, _ROUNDS.value, max(calls, 4), clock.on_the_wall)
        for side, step in steps.items() if _KERNELS.value else ():
            clock.print_profile(side, step, _KERNELS.value)
    return {
        "step": name,
        **{f"{side} ms": us / 1e3 for side, us in times.items()},
        "ratio": times["peer"] / times["jtile"],
        "floor": floor,
        **{f"{side} GB": step.temporaries for side, step in steps.items()},
    }


def main(_: Sequence[str]) -> None:
    if jax.default_backend() != "gpu":
        raise app.UsageError("The benchmarks need a Hopper GPU.")
    for name in _STEPS.value:
        print(tabulate.tabulate([_row(*STEPS[name])], "keys", "github", floatfmt=".3f"), flush=True)


if __name__ == "__main__":
    app.run(main)
