"""What it costs where a kernel cannot run as usual: the norms in plain JAX, and copied slices."""

from __future__ import annotations

import concurrent.futures
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import tabulate
from absl import app
from flax import nnx

import jtile
import jtile.nn
from benchmarks import clock, turns

_NORMS = (
    (32768, 4096, "bfloat16"),
    (8192, 16384, "bfloat16"),
    (65536, 768, "bfloat16"),
    (16384, 4096, "float32"),
)


def _calls(functions: Mapping[str, Any], *arrays: Any) -> dict[str, clock.Call]:
    with jtile.use_backend("xla"):
        compiled = {name: jax.jit(f).lower(*arrays).compile() for name, f in functions.items()}
    return {name: lambda _, f=f: f(*arrays) for name, f in compiled.items()}


def _forward(layer: Any, x: jax.Array) -> jax.Array:
    return layer(x)


def _with_backward(layer: Any, x: jax.Array) -> Any:
    """The barrier keeps XLA from fusing the two passes, as the rest of a model would."""
    y, pull_back = jax.vjp(_forward, layer, x)
    return y, *pull_back(jax.lax.optimization_barrier(y))


def norm(name: str, rows: int, width: int, dtype: str) -> dict[str, clock.Call]:
    x, calls = jax.random.normal(jax.random.key(0), (rows, width), dtype), {}
    for side, nn in (("jtile", jtile.nn), ("Flax", nnx)):
        layer = getattr(nn, name)(width, param_dtype=dtype, rngs=nnx.Rngs(0))
        calls |= _calls({side: _forward, f"{side}, with backward": _with_backward}, layer, x)
    return calls


def slices(rows: int) -> dict[str, clock.Call]:
    """A scan over 16 stacked weights. An exported program copies each slice."""
    x = jax.random.normal(jax.random.key(0), (rows, 4096), jnp.bfloat16)
    weights = jax.random.normal(jax.random.key(1), (16, 4096, 4096), jnp.bfloat16) / 64

    def layers(matmul: Any, x: jax.Array, weights: jax.Array) -> jax.Array:
        return jax.lax.scan(lambda x, w: (matmul(x, w), None), x, weights)[0]

    ours = functools.partial(layers, functools.partial(jtile.matmul, backend="hopper"))
    exported = jax.export.export(jax.jit(ours))(x, weights).call
    xla = functools.partial(layers, jnp.matmul)
    return _calls({"jtile": ours, "XLA": xla, "jtile, copying": exported}, x, weights)


def _table(races: Mapping[str, Callable[[], dict[str, clock.Call]]], by: Any) -> str:
    with turns.compiling(), concurrent.futures.ThreadPoolExecutor(4) as pool:
        contenders = dict(zip(races, pool.map(lambda make: make(), races.values()), strict=True))
    with turns.timing():
        rows = [{"µs": name} | clock.race(each, 5, 12, by) for name, each in contenders.items()]
    return tabulate.tabulate(rows, "keys", "github", ".0f")


def main(_: Sequence[str]) -> None:
    if jax.default_backend() != "gpu":
        raise app.UsageError("The benchmarks need a Hopper GPU.")
    norms = {
        f"{name} {rows}x{width} {dtype}": functools.partial(norm, name, rows, width, dtype)
        for name in ("LayerNorm", "RMSNorm")
        for rows, width, dtype in _NORMS
    }
    print(_table(norms, clock.on_device), flush=True)
    print(
        _table({f"{n} rows": functools.partial(slices, n) for n in (16, 8192)}, clock.on_the_wall)
    )


if __name__ == "__main__":
    app.run(main)
