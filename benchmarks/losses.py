"""The mean cross-entropy with both gradients, beside XLA, `torch.compile` and liger."""

from __future__ import annotations

import functools
import importlib
from typing import Any

import jax
import jax.numpy as jnp

import jtile
from benchmarks.case import Case


def _whole(x: jax.Array, w: jax.Array, labels: jax.Array) -> jax.Array:
    logits = jnp.float32(x @ w.T)
    return (jax.nn.logsumexp(logits, 1) - logits[jnp.arange(len(x)), labels]).mean()


@functools.cache
def _compiled() -> Any:
    torch = importlib.import_module("torch")
    loss = torch.nn.functional.cross_entropy
    return torch.compile(lambda x, w, labels: loss((x @ w.T).float(), labels), dynamic=False)


def _in_torch(by_liger: bool, _: Any, x: Any, w: Any, labels: Any) -> list[Any]:
    inputs = [each.detach().requires_grad_() for each in (x, w)]
    if by_liger:
        module = importlib.import_module("liger_kernel.transformers.functional")
        loss = module.liger_fused_linear_cross_entropy(*inputs, labels.long())
    else:
        loss = _compiled()(*inputs, labels.long())
    return [loss, *importlib.import_module("torch").autograd.grad(loss, inputs)]


def case(tokens: int, words: int, width: int, floor: float, cap: float | None = None) -> Case:
    """Under a `cap` of bytes the peer is liger, since the others hold all the logits."""

    def operands(x: jax.Array, w: jax.Array) -> Any:
        return x, w * width**-0.5, jax.random.randint(jax.random.key(0), (tokens,), 0, words)

    def with_gradients(loss: Any, *arrays: jax.Array) -> Any:
        value, gradients = jax.value_and_grad(loss, (0, 1))(*arrays)
        return value[None], *gradients

    options: Any = {"transpose_w": True, "reduction": "mean", "max_bytes": cap}
    return Case(
        f"{tokens}x{words}x{width}" + (f", in {cap / 1e9:g} GB" if cap else ""),
        ((tokens, width), (words, width)),
        6 * tokens * words * width,
        functools.partial(with_gradients, functools.partial(jtile.linear_cross_entropy, **options)),
        functools.partial(with_gradients, _whole),
        floor,
        {"liger_kernel" if cap else "torch": functools.partial(_in_torch, bool(cap))},
        tolerance=4,
        prepare={"": operands},
        is_xla_timed=not cap,
    )


CASES = [
    case(8192, 128256, 4096, 1.02),
    case(8192, 128256, 4096, 1.2, cap=0.5e9),
    case(16384, 151936, 1024, 1.25),  # This floor is over XLA; the table's ratio may be over torch.
]
