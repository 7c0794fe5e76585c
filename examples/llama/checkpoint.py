"""Loads a checkpoint in Hugging Face's layout into `model.Llama`."""

from __future__ import annotations

import collections
import dataclasses
import json
import operator
import pathlib
from collections.abc import Mapping, Sequence
from typing import Any

import huggingface_hub
import jax.numpy as jnp
import numpy as np
import safetensors
from flax import nnx

import jtile
import jtile.nn
from examples.llama.model import Config, Llama

_DTYPES = {
    **{f"{kind.upper()}{8 * size}": f"{kind}{size}" for kind in "fiu" for size in (1, 2, 4, 8)},
    "BF16": jnp.bfloat16,
    "F8_E4M3": jnp.float8_e4m3fn,
    "F8_E5M2": jnp.float8_e5m2,
    "F8_E8M0": jnp.float8_e8m0fnu,
}
# The settings that are served, of those that change the arithmetic. The first is the default.
_SERVED = {
    "model_type": ("llama", "qwen3"),
    "hidden_act": ("silu",),
    "attention_bias": (False,),
    "mlp_bias": (False,),
    "use_sliding_window": (False,),
    "rope_type": ("default", "llama3", "linear"),
    "partial_rotary_factor": (1,),
}
_PROJECTIONS = {
    "qkv": ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
    "out": ("self_attn.o_proj",),
    **{f"mlp.{name}": (f"mlp.{name}_proj",) for name in ("gate", "up", "down")},
}


def folder_of(name: str) -> pathlib.Path:
    """A folder, or the download of a model on the Hub. One that is not served is not fetched."""
    if (folder := pathlib.Path(name).expanduser()).is_dir():
        return folder
    if name.startswith(("/", ".", "~")) or name.count("/") != 1:
        raise ValueError("There is no such folder, and a name on the Hub is like owner/model.")
    config_of(
        json.loads(pathlib.Path(huggingface_hub.hf_hub_download(name, "config.json")).read_text())
    )
    wanted = ["*.json", "*.jinja", "model*.safetensors"]
    return pathlib.Path(huggingface_hub.snapshot_download(name, allow_patterns=wanted))


def read_tensors(path: pathlib.Path) -> dict[str, np.ndarray]:
    """The library's own NumPy reader has no fp8."""
    try:
        stored = safetensors.deserialize(path.read_bytes())
    except safetensors.SafetensorError as error:
        raise ValueError(f"{path} is damaged ({error}); fetch it again.") from None
    return {
        name: np.frombuffer(x["data"], _DTYPES[x["dtype"]]).reshape(x["shape"])
        for name, x in stored
    }


def _modules(folder: pathlib.Path) -> dict[str, dict[str, np.ndarray]]:
    """The tensors of each module, by their suffixes."""
    modules = collections.defaultdict(dict)
    for path in sorted(folder.glob("model*.safetensors")):
        for name, x in read_tensors(path).items():
            module, _, suffix = name.removeprefix("model.").rpartition(".")
            if suffix in modules[module]:
                raise ValueError(
                    f"{path.name} and another file both have {name}; remove the stale."
                )
            modules[module][suffix] = x
    return {name: own for name, own in modules.items() if not name.endswith("rotary_emb")}


def config_of(stored: Mapping[str, Any]) -> Config:
    rope = stored.get("rope_parameters") or stored.get("rope_scaling") or {}
    stored = {"model_type": None, "rope_type": rope.get("type", "default"), **stored, **rope}
    for name, served in _SERVED.items():
        if stored.get(name, served[0]) not in served:
            raise ValueError(
                f"This model's {name} is {stored.get(name)!r}, and the example serves only "
                f"{' or '.join(map(repr, served))}."
            )
    heads = stored["num_attention_heads"]
    return Config(
        vocabulary=stored["vocab_size"],
        layers=stored["num_hidden_layers"],
        width=stored["hidden_size"],
        hidden=stored["intermediate_size"],
        heads=heads,
        kv_heads=stored.get("num_key_value_heads") or heads,
        frequencies=_frequencies(stored, stored.get("head_dim") or stored["hidden_size"] // heads),
        epsilon=stored.get("rms_norm_eps", 1e-6),
        is_tied=stored.get("tie_word_embeddings", False),
        has_qk_norm=stored["model_type"] == "qwen3",
    )


def _frequencies(stored: Mapping[str, Any], size: int) -> tuple[float, ...]:
    """To reach further, Llama 3 slows the pairs that turned little in training; "linear", all."""
    frequencies = stored.get("rope_theta", 10000.0) ** -(np.arange(0, size, 2) / size)
    kept = np.full_like(frequencies, stored["rope_type"] == "default")  # From 0 to 1.
    if stored["rope_type"] == "llama3":
        turns = frequencies * stored["original_max_position_embeddings"] / (2 * np.pi)
        kept = np.interp(turns, (stored["low_freq_factor"], stored["high_freq_factor"]), (0, 1))
    return tuple((frequencies * (kept + (1 - kept) / (stored.get("factor") or 1))).tolist())


def load(folder: pathlib.Path, dtype: Any = jnp.bfloat16, fp8: Any = False) -> Llama:
    """No random weights are made first."""
    stored = json.loads((folder / "config.json").read_text())
    config, modules = dataclasses.replace(config_of(stored), fp8=fp8), _modules(folder)
    if config.is_tied and (head := modules.get("lm_head")):  # Some files store it a second time.
        is_tied = np.array_equal(head.get("weight", ()), modules["embed_tokens"]["weight"])
        config = dataclasses.replace(config, is_tied=is_tied)
        modules = {name: x for name, x in modules.items() if name != "lm_head" or not is_tied}
    quantization = stored.get("quantization_config") or {}
    scheme = quantization.get("quant_method")
    if scheme == "gptq":
        scheme = quantization.get("checkpoint_format") or quantization.get("format") or scheme

    def weights(name: str, is_linear: bool = False) -> Any:
        if name not in modules:
            raise ValueError(f"No model*.safetensors in {folder} has the tensors of {name}.")
        own = modules.pop(name)
        if own.keys() == {"weight"} and own["weight"].itemsize > 1:
            return (
                jnp.asarray(own["weight"], dtype).T
                if is_linear
                else jnp.asarray(own["weight"], dtype)
            )
        if not (is_linear and scheme) or ("bias" in own and own["bias"].any()):
            raise ValueError(
                f"The example cannot read {name}, which has the tensors {sorted(own)}."
            )
        return jtile.QuantizedArray.from_checkpoint(str(scheme), own, dtype=dtype)

    def put(layer: Any, attribute: str, name: str, x: Any) -> None:
        if x.shape != (shape := getattr(layer, attribute).shape):
            raise ValueError(f"{name} has shape {x.shape}, where config.json gives {shape}.")
        is_quantized = isinstance(x, jtile.QuantizedArray)
        setattr(layer, attribute, jtile.nn.QuantizedKernel(x) if is_quantized else nnx.Param(x))

    model = nnx.eval_shape(lambda: Llama(config, dtype, nnx.Rngs(0)))
    put(model.embed, "embedding", "embed_tokens", weights("embed_tokens"))
    put(model.norm, "scale", "norm", weights("norm"))
    if not config.is_tied:
        put(model.head, "kernel", "lm_head", weights("lm_head", is_linear=True))
    for number, block in enumerate(model.blocks):
        at = f"layers.{number}."
        put(block.attention_norm, "scale", at, weights(at + "input_layernorm"))
        put(block.mlp_norm, "scale", at, weights(at + "post_attention_layernorm"))
        for ours, theirs in _PROJECTIONS.items():
            parts = [weights(at + name, is_linear=True) for name in theirs]
            names = " with ".join(at + name for name in theirs)
            put(operator.attrgetter(ours)(block), "kernel", names, _side_by_side(parts))
        if config.has_qk_norm:
            scales = jnp.stack([weights(f"{at}self_attn.{x}_norm") for x in "qk"])
            put(block, "qk_scale", at, scales.repeat(np.array([config.heads, config.kv_heads]), 0))
    if modules:
        raise ValueError(f"config.json has no place for the tensors of {min(modules)}; check it.")
    return model


def _side_by_side(parts: Sequence[Any]) -> Any:
    """Joins matrices along their columns, so that one product serves them all."""
    first, packed = parts[0], [x for x in parts if isinstance(x, jtile.QuantizedArray)]
    if len(parts) == 1:
        return first
    are_alike = len(packed) == len(parts) and len({x.format for x in packed}) == 1
    if not are_alike or first.format == "nvfp4":  # That has a scale for each whole matrix.
        plain = (jtile.dequantize(x) if isinstance(x, jtile.QuantizedArray) else x for x in parts)
        return jnp.concatenate(list(plain), axis=1)

    def by_columns(x: Any, scales: Any) -> Any:
        return jnp.repeat(scales, x.block[1] or x.shape[1], axis=1)[:, : x.shape[1]]

    scales = jnp.concatenate([by_columns(x, x.scales) for x in parts], axis=1)
    zeros = [0 * x.scales if x.zero_points is None else x.zero_points for x in parts]
    zeros = jnp.concatenate(list(map(by_columns, parts, zeros)), axis=1).astype(jnp.int8)
    return jtile.QuantizedArray.from_values(
        jnp.concatenate([x.values for x in parts], axis=1),
        scales,
        first.format,
        block=first.block[0],
        zero_points=zeros if zeros.any() else None,
        signed=True,
        dtype=first.dtype,
    )
