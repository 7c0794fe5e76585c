"""Loads GPT-2, checks it against plain JAX, prints its perplexity in three formats, and writes."""

from __future__ import annotations

import dataclasses
import functools
import json
import pathlib
from collections.abc import Sequence

import huggingface_hub
import jax
import jax.numpy as jnp
import numpy as np
import optax
import safetensors.numpy
import tabulate
import tokenizers
from absl import app, flags, logging

import jtile.nn
from examples import generation
from examples.gpt2 import model as models
from examples.gpt2 import plain

_MODEL = flags.DEFINE_string("model", "openai-community/gpt2", "A GPT-2 on the Hugging Face Hub.")
_PROMPT = flags.DEFINE_string("prompt", "The lighthouse keeper", "What to continue.")
_TOKENS = flags.DEFINE_integer("tokens", 30, "How many tokens to write.", lower_bound=0)
_HEAT = flags.DEFINE_float("temperature", 0.8, "0 takes the likeliest token.", lower_bound=0)
_TEXT = flags.DEFINE_string(
    "text", str(pathlib.Path(__file__).with_name("sample.txt")), "A file to measure perplexity on."
)


def _perplexity(logits: jax.Array, tokens: jax.Array) -> float:
    losses = optax.softmax_cross_entropy_with_integer_labels(logits[:, :-1], tokens[:, 1:])
    return float(jnp.exp(losses.mean()))


def main(_: Sequence[str]) -> None:
    logging.set_verbosity(logging.WARNING)
    fetch = functools.partial(huggingface_hub.hf_hub_download, _MODEL.value)
    stored = json.loads(pathlib.Path(fetch("config.json")).read_text())
    config = models.Config(*(stored[field.name] for field in dataclasses.fields(models.Config)))
    tokenizer = tokenizers.Tokenizer.from_file(fetch("tokenizer.json")).compile()
    text, prompt = pathlib.Path(_TEXT.value).read_text(), tokenizer.encode(_PROMPT.value).ids
    tokens = jnp.array([tokenizer.encode(text).ids[: config.n_positions]])
    if not 0 < len(prompt) <= config.n_positions - _TOKENS.value or tokens.size < 2:
        raise app.UsageError(
            f"Give a text of two tokens or more, and a prompt that is not empty and leaves room "
            f"for --tokens among the model's {config.n_positions}."
        )
    loaded = safetensors.numpy.load_file(fetch("model.safetensors"))
    weights = {name.removeprefix("transformer."): x for name, x in loaded.items()}

    with jax.default_matmul_precision("highest"):
        expected = plain.logits(config, weights, tokens)
        exact = generation.logits(models.load(config, weights, jnp.float32), tokens)
    np.testing.assert_allclose(exact, expected, atol=0.02)
    print(f"In float32, logits are within {jnp.abs(exact - expected).max():.1e} of plain JAX's.\n")

    model = models.load(config, weights, jnp.bfloat16)
    formats = {
        "bfloat16": model,
        "int8": jtile.nn.quantize(model, "int8"),
        "int4": jtile.nn.quantize(model, "int4", block=32, zero_point=True),
    }
    rows = [("float32", _perplexity(exact, tokens))]
    rows += [
        (name, _perplexity(generation.logits(each, tokens), tokens))
        for name, each in formats.items()
    ]
    print(
        tabulate.tabulate(rows, ("weights", f"perplexity of {tokens.size} tokens"), floatfmt=".2f")
    )
    steps = generation.generate(model, [prompt], _TOKENS.value, temperature=_HEAT.value, top_k=40)
    print("\n" + tokenizer.decode(prompt + [token for new in steps for token in new[0].tolist()]))


if __name__ == "__main__":
    app.run(main)
