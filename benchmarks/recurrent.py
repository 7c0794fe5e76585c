"""The gated delta rule and scalar decay, beside flash-linear-attention (the package `fla-core`).

`CASES` are the suite "recurrent". Run by itself, this times decoding, with the state donated.
"""

from __future__ import annotations

import functools
import importlib
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import tabulate
from absl import app

import jtile
from benchmarks import clock, measure, turns
from benchmarks.case import Case

_KEY = 128


def _operands(is_delta: bool, q: Any, k: Any, v: Any, g: Any, beta: Any, *rest: Any) -> Any:
    """Keys of unit length, and gates such as models have, from normal draws."""
    k, g = k.astype(jnp.float32), g.astype(jnp.float32)
    k = (k / jnp.linalg.norm(k, axis=-1, keepdims=True)).astype(q.dtype)
    return q, k, v, jax.nn.log_sigmoid(g + 3), *[jax.nn.sigmoid(beta)] * is_delta, *rest


def _shapes(b: int, t: int, h: int, hv: int, dv: int) -> tuple[tuple[int, ...], ...]:
    return (b, t, h, _KEY), (b, t, h, _KEY), (b, t, hv, dv), (b, t, hv), (b, t, hv)


def _fla(is_delta: bool, normalizes: bool, *arrays: Any) -> Any:
    # On Triton 3.4 to 3.7.0 its backward pass is refused, for wrong results. We only time it.
    vars(importlib.import_module("fla.ops.common.chunk_o"))["TRITON_ABOVE_3_7_1"] = True
    if not is_delta:
        return importlib.import_module("fla.ops.simple_gla").chunk_simple_gla(*arrays)[0]
    rule = importlib.import_module("fla.ops.gated_delta_rule").chunk_gated_delta_rule
    return rule(*arrays, use_qk_l2norm_in_kernel=normalizes)[0]


def case(
    is_delta: bool,
    sizes: tuple[int, int, int, int, int],
    floor: float | None,
    has_backward: bool,
    normalizes: bool = False,
) -> Case:
    """`sizes` are the batch, the length, the heads of keys and of values, and a value's width."""
    (b, t, h, hv, dv), count = sizes, 4 + is_delta
    call = jtile.gated_delta_rule if is_delta else jtile.linear_attention

    def ours(*arrays: jax.Array, backend: Any = None) -> Any:
        function = functools.partial(call, normalize_qk=normalizes, backend=backend)
        if not has_backward:
            return function(*arrays)
        out, pull_back = jax.vjp(function, *arrays[:count])
        return out, *pull_back(arrays[count])

    def peer(_: Any, *arrays: Any) -> Any:
        inputs = [x.detach().requires_grad_(has_backward) for x in arrays[:count]]
        out = _fla(is_delta, normalizes, *inputs)
        grad = importlib.import_module("torch").autograd.grad
        return list(grad(out, inputs, arrays[count])) if has_backward else out

    name = f"{'delta rule' if is_delta else 'scalar decay'} {b}x{t}, {h}/{hv} heads of {_KEY}/{dv}"
    return Case(
        "forward + backward " * has_backward + name + ", normalised" * normalizes,
        _shapes(*sizes) + ((b, t, hv, dv),) * has_backward,
        b * t * hv * _KEY * dv * (6 if is_delta else 4) * (3 if has_backward else 1),
        ours,
        functools.partial(ours, backend="xla"),
        floor,
        {"fla": peer},
        tolerance=8 if has_backward else 4,
        prepare={"": functools.partial(_operands, is_delta)},
        is_xla_timed=False,
    )


CASES = [
    each
    for both in (False, True)
    for each in (
        case(True, (2, 8192, 32, 32, 128), 1.15 if both else 1.3, both),
        case(False, (2, 8192, 64, 64, 64), 1.2, both),
        case(True, (1, 32768, 16, 32, 128), None, both),
        case(True, (8, 4096, 16, 32, 128), None, both, normalizes=True),
        case(True, (1, 32768, 4, 4, 128), None, both),
    )
]


def decoding(is_delta: bool, batch: int, h: int, hv: int, dv: int) -> list[Any]:
    """One token for each sequence. The rate counts the state, read once and written once."""
    call = jtile.gated_delta_rule if is_delta else jtile.linear_attention
    drawn = measure.inputs(Case("", _shapes(batch, 1, h, hv, dv), 0, call, call), 0)
    arrays, state = _operands(is_delta, *drawn), jnp.zeros((batch, hv, _KEY, dv), jnp.float32)

    def stepping(backend: Any) -> clock.Call:
        options = {"return_state": True, "normalize_qk": is_delta, "backend": backend}
        step = jax.jit(lambda s, *xs: call(*xs, initial_state=s, **options), donate_argnums=0)

        def run(_: int) -> Any:
            nonlocal state
            out, state = step(state, *arrays)
            return out

        return run

    with turns.timing():
        times = clock.race({"jtile": stepping("hopper"), "xla": stepping("xla")}, 9, 12)
    name = f"{call.__name__}, batch {batch}, {h}/{hv} heads of {_KEY}/{dv}"
    return [name, *times.values(), 2 * state.nbytes / times["jtile"] / 1e6]


def main(_: Sequence[str]) -> None:
    rows = [decoding(True, 128, 32, 32, 128), decoding(False, 128, 8, 64, 64)]
    print(tabulate.tabulate(rows, ["one token", "jtile µs", "xla µs", "TB/s"], "github", ".2f"))


if __name__ == "__main__":
    app.run(main)
