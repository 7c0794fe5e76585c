"""Whole layers of experts with their routers, beside liger's and PyTorch's grouped product.

Times are the sums of all the kernels that a layer launches. If liger is installed, its forward
pass is timed too.
"""

from __future__ import annotations

import concurrent.futures
import dataclasses
import functools
import importlib
import importlib.util
import re
import sys
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import tabulate
from absl import app, flags
from flax import nnx

import jtile.nn
from benchmarks import clock, turns


@dataclasses.dataclass(frozen=True)
class Layer:
    """With `is_skewed`, half the tokens take the first expert."""

    model: str
    width: int
    hidden: int
    top_k: int
    experts: int
    tokens: int = 16384
    has_backward: bool = False
    is_skewed: bool = False
    floor: float | None = None

    def __str__(self) -> str:
        notes = ", with backward" * self.has_backward + ", skewed" * self.is_skewed
        return f"{self.model}, {self.tokens} tokens{notes}"


_QWEN = functools.partial(Layer, "Qwen3-30B", 2048, 768, 8, 128)
_OTHERS = ("Mixtral", 4096, 14336, 2, 8), ("gpt-oss-20b", 2880, 2880, 4, 32)
_USES = (8192, False), (8192, True), (32, False)
LAYERS = [
    _QWEN(floor=1.55),
    _QWEN(has_backward=True, floor=1.95),
    _QWEN(32, floor=1.12),
    _QWEN(is_skewed=True),
    _QWEN(has_backward=True, is_skewed=True),
    *(Layer(*x, tokens, has_backward) for x in _OTHERS for tokens, has_backward in _USES),
]
_MATCH = flags.DEFINE_string("match", "", "Runs only the layers whose names match this.")
_PEERS = flags.DEFINE_list("peers", ["torch", "liger"], "The peers to time, if they are installed.")
_JOBS = flags.DEFINE_integer("jobs", 1, "Processes that compile at once.", lower_bound=1)
_KERNELS = flags.DEFINE_bool("kernels", False, "Also lists each of jtile's kernels.")


def operands(layer: Layer) -> list[jax.Array]:
    """The tokens, the router, the three matrices, and the result's cotangent."""
    (e, h, i), t = (layer.experts, layer.width, layer.hidden), layer.tokens
    shapes = (t, h), (h, e), (e, h, i), (e, h, i), (e, i, h), (t, h)
    scales = 1, h**-0.5, h**-0.5, h**-0.5, i**-0.5, 1
    keys = jax.random.split(jax.random.key(0, impl="rbg"), len(shapes))
    x, router, *rest = (
        (scale * jax.random.normal(key, shape)).astype(jnp.bfloat16)
        for key, shape, scale in zip(keys, shapes, scales, strict=True)
    )
    if layer.is_skewed:  # The first feature, by its sign, decides for or against the first expert.
        x, router = x.at[:, 0].set(jnp.sign(x[:, 0])), router.at[0, 0].set(16)
    return [x, router, *rest]


def ours(layer: Layer, *arrays: jax.Array) -> tuple[jax.Array, ...]:
    def forward(x: jax.Array, *kernels: jax.Array) -> jax.Array:
        sizes: Any = {"num_experts": layer.experts, "top_k": layer.top_k}
        model = nnx.eval_shape(
            lambda: jtile.nn.MoE(layer.width, layer.hidden, **sizes, rngs=nnx.Rngs(0))
        )
        for name, kernel in zip(("router", "gate", "up", "down"), kernels, strict=True):
            getattr(model, name).kernel = nnx.Param(kernel)
        return model(x)

    if not layer.has_backward:
        return (forward(*arrays[:-1]),)
    out, pull_back = jax.vjp(forward, *arrays[:-1])
    return out, *pull_back(arrays[-1])


def _by_grouped_product(x: Any, first: Any, second: Any, choices: Any, weights: Any) -> Any:
    torch = importlib.import_module("torch")
    order = choices.flatten().argsort(stable=True)
    counts = torch.histc(choices.float(), len(first), 0, len(first) - 1)
    stops = counts.cumsum(0, dtype=torch.int32)
    rows = x[order // choices.shape[1]]
    gate, up = torch._grouped_mm(rows, first.mT, offs=stops).chunk(2, -1)
    rows = torch._grouped_mm(torch.nn.functional.silu(gate) * up, second.mT, offs=stops)
    rows = rows[order.argsort()].view(*choices.shape, -1)
    return (rows * weights[..., None]).sum(1)


def _peer(name: str, layer: Layer, arrays: Sequence[jax.Array]) -> clock.Call:
    """The same layer in PyTorch, with its matrices laid out as the peers take them."""
    torch = importlib.import_module("torch")
    experts: Any = _by_grouped_product
    if name == "liger":
        experts = importlib.import_module("liger_kernel.ops.fused_moe").LigerFusedMoEFunction.apply
    x, router, gate, up, down, dout = map(torch.from_dlpack, arrays)
    inputs = x, router, torch.cat([gate, up], 2).mT.contiguous(), down.mT.contiguous()
    x, router, first, second = inputs = [
        a.detach().requires_grad_(layer.has_backward) for a in inputs
    ]

    def call(_: int) -> list[Any]:
        logits, choices = (x @ router).float().topk(layer.top_k)
        out = experts(x, first, second, choices.int(), logits.softmax(-1).to(x.dtype))
        return [out, *(torch.autograd.grad(out, inputs, dout) if layer.has_backward else ())]

    return call


def _require_alike(actual: jax.Array, peer: Any) -> None:
    """The peers round their logits, so a few tokens go to other experts. Most rows must agree."""
    torch = importlib.import_module("torch")
    actual, peer = torch.from_dlpack(actual).float(), peer.detach().float()
    if not (error := ((actual - peer).norm(dim=-1) / peer.norm(dim=-1)).median()) < 0.03:
        raise ArithmeticError(f"jtile's rows differ from the peer's by {error:.2g} of their norm.")


def row(layer: Layer, peers: Sequence[str], lists_kernels: bool) -> dict[str, Any]:
    with turns.compiling(), jtile.use_backend("hopper"):
        draw = jax.jit(functools.partial(operands, layer)).lower().compile()
        step = jax.jit(functools.partial(ours, layer)).lower(*draw.out_info).compile()
        peers = [name for name in peers if name == "torch" or not layer.has_backward]
        for name in peers:  # Its libraries load in the first call.
            few = dataclasses.replace(layer, width=128, hidden=128, tokens=128)
            _peer(name, few, jax.jit(functools.partial(operands, few))())(0)
    with turns.timing():
        arrays = draw()
        calls: dict[str, clock.Call] = {name: _peer(name, layer, arrays) for name in peers}
        for call in calls.values():
            for pair in zip(step(*arrays)[:2], call(0)[:2], strict=True):
                _require_alike(*pair)
        times = clock.race({"jtile": lambda _: step(*arrays), **calls}, rounds=7, calls=6)
        if lists_kernels:
            clock.print_profile(str(layer), lambda _: step(*arrays))
    print(layer, {name: round(time, 1) for name, time in times.items()}, file=sys.stderr)
    flops = (
        6 * layer.tokens * layer.top_k * layer.width * layer.hidden * (1 + 2 * layer.has_backward)
    )
    sizes: Any = step.memory_analysis()
    return {
        "layer": str(layer),
        "jtile µs": times["jtile"],
        "TFLOP/s": flops / times["jtile"] / 1e6,
        "GB": sizes.temp_size_in_bytes / 1e9,
        **{f"{name} µs": times[name] for name in peers},
        **{f"over {name}": times[name] / times["jtile"] for name in peers},
        "floor": layer.floor,
    }


def main(_: Sequence[str]) -> None:
    packages = {"torch": "torch", "liger": "liger_kernel"}
    peers = [name for name in _PEERS.value if importlib.util.find_spec(packages[name])]
    layers = [layer for layer in LAYERS if re.search(_MATCH.value, str(layer))]
    work = functools.partial(row, peers=peers, lists_kernels=_KERNELS.value)
    with concurrent.futures.ProcessPoolExecutor(_JOBS.value, max_tasks_per_child=1) as pool:
        print(tabulate.tabulate(list(pool.map(work, layers)), "keys", "github", floatfmt=".3f"))


if __name__ == "__main__":
    app.run(main)
