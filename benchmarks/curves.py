"""Trains one small Llama in bfloat16 and by both fp8 recipes, and prints where each loss ends.

It predicts the next byte of JAX's own source, so it needs no download. Every run has the same
first weights and the same batches.
"""

from __future__ import annotations

import pathlib
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
import tabulate
import tqdm
from absl import app, flags
from flax import nnx

from examples.llama import training
from examples.llama.model import Config, Llama

_STEPS = flags.DEFINE_integer("steps", 400, "Of each run.", lower_bound=10)
_BATCH = flags.DEFINE_integer("batch", 16, "Sequences of 512 bytes in a step.", lower_bound=1)


def curve(text: np.ndarray, fp8: Any) -> list[jax.Array]:
    frequencies = tuple(10000.0 ** -(n / 64) for n in range(0, 64, 2))
    config = Config(256, 4, 512, 2048, 8, 8, frequencies, fp8=fp8)
    state = training.start(nnx.jit(lambda: Llama(config, jnp.float32, nnx.Rngs(0)))())
    rates = optax.warmup_cosine_decay_schedule(0, 1e-3, _STEPS.value // 10, _STEPS.value)
    windows, random = np.lib.stride_tricks.sliding_window_view(text, 513), np.random.default_rng(0)
    step, losses = jax.jit(training.step, donate_argnums=0), []
    for rate in tqdm.tqdm(np.asarray(rates(np.arange(_STEPS.value))), f"fp8={fp8}", disable=None):
        batch = windows[random.integers(len(windows), size=_BATCH.value)].astype(np.int32)
        state, loss = step(state, batch[:, :-1], batch[:, 1:], rate)
        losses.append(loss)
    return losses


def main(_: Sequence[str]) -> None:
    files = sorted(pathlib.Path(jax.__file__).parent.rglob("*.py"))
    text = np.frombuffer(b"".join(file.read_bytes() for file in files), np.uint8)
    curves = {f"fp8={fp8!r}": np.array(curve(text, fp8)) for fp8 in (False, True, "block")}
    rows = [(name, x[0], x[-(len(x) // 10) :].mean()) for name, x in curves.items()]
    print(tabulate.tabulate(rows, ("", "first loss", "mean of the last tenth"), "github", ".4f"))


if __name__ == "__main__":
    app.run(main)
