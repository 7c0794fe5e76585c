"""Answers prompts with a Llama, SmolLM2 or Qwen3, streaming the first answer as it is written."""

from __future__ import annotations

import itertools
import json
import pathlib
import time
from collections.abc import Sequence
from typing import Any

import jinja2.sandbox
import numpy as np
import tokenizers
from absl import app, flags, logging

import jtile.nn
from examples import generation
from examples.llama import checkpoint

_MODEL = flags.DEFINE_string(
    "model", "HuggingFaceTB/SmolLM2-135M-Instruct", "A name on the Hugging Face Hub, or a folder."
)
_PROMPTS = flags.DEFINE_multi_string(
    "prompt", ["Why is the sky blue?", "Name three fruits that grow on trees."], "May be repeated."
)
_CHAT = flags.DEFINE_bool("chat", True, "Puts each prompt in the model's chat template, if any.")
_FORMAT = flags.DEFINE_enum("format", "stored", ["stored", "int8", "int4"], "Of the weights.")
_TOKENS = flags.DEFINE_integer("tokens", 65, "The most tokens in an answer.", lower_bound=1)
_HEAT = flags.DEFINE_float("temperature", 0.6, "0 takes the likeliest token.", lower_bound=0)
_TOP_K = flags.DEFINE_integer("top_k", 50, "Draws from so many tokens; 0 for all.", lower_bound=0)
_TOP_P = flags.DEFINE_float("top_p", 0.9, "And from this share of those.", 0, 1)
_SEED = flags.DEFINE_integer("seed", 0, "Of the draws.")


def _settings(folder: pathlib.Path, name: str) -> dict[str, Any]:
    return json.loads((folder / name).read_text()) if (folder / name).exists() else {}


def _encoded(folder: pathlib.Path, tokenizer: Any, prompt: str) -> list[int]:
    settings, own = _settings(folder, "tokenizer_config.json"), folder / "chat_template.jinja"
    template = own.read_text() if own.exists() else settings.get("chat_template")
    if not (template and _CHAT.value):
        return tokenizer.encode(prompt).ids
    names = {
        k: x["content"] if isinstance(x, dict) else x
        for k, x in settings.items()
        if k.endswith("_token")
    }
    environment = jinja2.sandbox.SandboxedEnvironment(trim_blocks=True, lstrip_blocks=True)
    chat = {"messages": [{"role": "user", "content": prompt}], "add_generation_prompt": True}
    text = environment.from_string(template).render(**chat, **names)
    return tokenizer.encode(text, add_special_tokens=False).ids


def main(argv: Sequence[str]) -> None:
    logging.set_verbosity(logging.WARNING)
    if len(argv) > 1:
        raise app.UsageError(f"Unexpected arguments {argv[1:]}; give each prompt as --prompt.")
    try:
        folder = checkpoint.folder_of(_MODEL.value)
        model = checkpoint.load(folder)
        if _FORMAT.value != "stored" and "quantization_config" in _settings(folder, "config.json"):
            raise ValueError("It is quantised already; leave out --format.")
        if _FORMAT.value != "stored":  # Small models bear rounding badly, so they get more scales.
            block = 128 if model.config.width >= 2048 else 32
            model = jtile.nn.quantize(
                model, _FORMAT.value, block=block, embeddings=model.config.is_tied
            )
        tokenizer = tokenizers.Tokenizer.from_str((folder / "tokenizer.json").read_text()).compile()
        prompts = [_encoded(folder, tokenizer, prompt) for prompt in _PROMPTS.value]
    except KeyError as error:
        raise SystemExit(f"Cannot load {_MODEL.value}: it lacks {error}.") from None
    except jinja2.TemplateError as error:
        raise SystemExit(f"The chat template fails ({error}); try --nochat.") from None
    except (ValueError, OSError) as error:
        raise SystemExit(f"Cannot load {_MODEL.value}: {error}") from None
    settings = _settings(folder, "config.json") | _settings(folder, "generation_config.json")
    ends, room = (
        np.ravel(settings.get("eos_token_id", ())),
        settings.get("max_position_embeddings", 2048),
    )
    if not all(0 < len(prompt) <= room - _TOKENS.value for prompt in prompts):
        raise SystemExit(
            f"The prompts have {list(map(len, prompts))} tokens. Each needs at least one, and with "
            f"the {_TOKENS.value} of --tokens, at most the model's {room}."
        )

    def text(tokens: Sequence[int]) -> str:
        return tokenizer.decode(list(itertools.takewhile(lambda token: token not in ends, tokens)))

    sampling = {"temperature": _HEAT.value, "top_k": _TOP_K.value, "top_p": _TOP_P.value}
    written, shown, times = np.zeros((len(prompts), 0), int), "", []
    print(f"> {_PROMPTS.value[0]}")
    for tokens in generation.generate(model, prompts, _TOKENS.value, _SEED.value, **sampling):
        written = np.concatenate([written, tokens], axis=1)
        times.append((time.perf_counter(), written.size))
        now = text(written[0].tolist()).rstrip("\ufffd")  # A character may be half written.
        print(now[len(shown) :], end="", flush=True)
        shown = now
        if np.isin(written, ends).any(axis=1).all():
            break
    print()
    for prompt, tokens in zip(_PROMPTS.value[1:], written[1:].tolist(), strict=True):
        print(f"\n> {prompt}\n{text(tokens)}")
    if len(times) > 1:  # The first token waited for the prompts, and for both programs to compile.
        seconds, count = np.subtract(times[-1], times[0])
        print(f"\n{count / seconds:.1f} tokens a second, in a batch of {len(prompts)}.")


if __name__ == "__main__":
    app.run(main)
