"""Fine-tunes a Llama, SmolLM2 or Qwen3 on a text file, and shows its loss falling."""

from __future__ import annotations

import pathlib
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
import tokenizers
import tqdm
from absl import app, flags, logging

from examples.llama import checkpoint, training

_MODEL = flags.DEFINE_string(
    "model", "HuggingFaceTB/SmolLM2-135M-Instruct", "A name on the Hugging Face Hub, or a folder."
)
_TEXT = flags.DEFINE_string("text", "LICENSE", "A file of UTF-8 text.")
_STEPS = flags.DEFINE_integer("steps", 10, "Of AdamW.", lower_bound=1)
_BATCH = flags.DEFINE_integer("batch", 2, "Sequences in a step.", lower_bound=1)
_LENGTH = flags.DEFINE_integer("length", 64, "Tokens in a sequence.", lower_bound=1)
_RATE = flags.DEFINE_float("rate", 1e-4, "The first learning rate. It falls to 0.")
flags.register_validator(_RATE, lambda rate: 0 <= rate <= 1, "Give a rate from 0 to 1.")
_RECIPES = {"false": False, "true": True, "block": "block"}
_FP8 = flags.DEFINE_enum("fp8", "false", _RECIPES, "The layers' `fp8=`.", case_sensitive=False)
_SEED = flags.DEFINE_integer("seed", 0, "Of the places from which sequences are taken.")


def main(argv: Sequence[str]) -> None:
    logging.set_verbosity(logging.WARNING)
    if len(argv) > 1:
        raise app.UsageError(f"Unexpected arguments {argv[1:]}; name the file with --text.")
    try:
        text = pathlib.Path(_TEXT.value).read_text("utf-8-sig")
    except OSError as error:
        raise SystemExit(f"Cannot read {_TEXT.value}: {error.strerror}.") from None
    except UnicodeError as error:
        raise SystemExit(f"{_TEXT.value} is not UTF-8 ({error}); save it as that.") from None
    if "\0" in text:
        raise SystemExit(f"{_TEXT.value} has zero bytes in it, as UTF-16 does; save it as UTF-8.")
    try:
        folder = checkpoint.folder_of(_MODEL.value)
        model = checkpoint.load(folder, jnp.float32, _RECIPES[_FP8.value])
        if any(x.dtype != jnp.float32 for x in jax.tree.leaves(model)):
            raise ValueError("Its weights are quantised; train the model that they were made from.")
        tokenizer = tokenizers.Tokenizer.from_str((folder / "tokenizer.json").read_text()).compile()
    except KeyError as error:
        raise SystemExit(f"Cannot load {_MODEL.value}: it lacks {error}.") from None
    except (ValueError, OSError) as error:
        raise SystemExit(f"Cannot load {_MODEL.value}: {error}") from None
    tokens = np.int32(tokenizer.encode(text).ids)
    if len(tokens) <= _LENGTH.value:
        raise SystemExit(f"{_TEXT.value} has {len(tokens)} tokens; give more text than --length.")

    windows = np.lib.stride_tricks.sliding_window_view(tokens, _LENGTH.value + 1)
    random, step = np.random.default_rng(_SEED.value), jax.jit(training.step, donate_argnums=0)
    state, losses = training.start(model), []
    for number in (bar := tqdm.trange(_STEPS.value, unit="step")):
        batch = windows[random.integers(len(windows), size=_BATCH.value)]
        rate = _RATE.value * (1 - number / _STEPS.value)
        state, loss = step(state, batch[:, :-1], batch[:, 1:], rate)
        losses.append(loss)
        shown = number if number == _STEPS.value - 1 else max(number - 1, 0)
        bar.set_postfix(loss=float(losses[shown]))  # To wait for the newest would idle the GPU.
    count = max(1, len(losses) // 5)
    first, last = np.mean(losses[:count]), np.mean(losses[-count:])
    print(f"The loss was {first:.3f} in the first fifth of the steps, and {last:.3f} in the last.")


if __name__ == "__main__":
    app.run(main)
