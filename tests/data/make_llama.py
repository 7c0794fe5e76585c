"""Writes `llama.npz`: logits by `transformers` 5.27.1, for SmolLM2 and for tiny random models.

It needs torch. The tests draw the tiny models' weights again, by `drawn`.
"""

import json
import pathlib

import numpy as np

REAL = "HuggingFaceTB/SmolLM2-135M-Instruct"
STRIDE = 97  # Of SmolLM2's vocabulary, only so far apart is kept, and the likeliest token.
_TINY = {
    "vocab_size": 80,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
}
_SCALING = {"factor": 4.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
CONFIGS = {
    "llama": {
        **_TINY,
        "model_type": "llama",
        "rope_theta": 500.0,
        "rope_scaling": {"rope_type": "llama3", "original_max_position_embeddings": 32, **_SCALING},
    },
    "qwen3": {
        **_TINY,
        "model_type": "qwen3",
        "head_dim": 32,
        "tie_word_embeddings": True,
        "rope_parameters": {"rope_type": "default", "rope_theta": 1e6},
    },
}
TOKENS = np.arange(24)[None] * 7 % 80


def drawn(shapes):
    rng = np.random.default_rng(0)
    return {name: np.float32(rng.normal(len(x) == 1, 0.15, x)) for name, x in shapes.items()}


def main():
    torch, transformers = __import__("torch"), __import__("transformers")
    torch.set_grad_enabled(False)
    models, arrays = transformers.AutoModelForCausalLM, {}
    for name, config in CONFIGS.items():
        model = models.from_config(
            transformers.AutoConfig.for_model(**json.loads(json.dumps(config)))
        )
        shapes = {key: tuple(x.shape) for key, x in model.named_parameters()}
        for x, value in zip(model.parameters(), drawn(shapes).values(), strict=True):
            x.copy_(torch.tensor(value))
        arrays |= {name: model(torch.tensor(TOKENS)).logits, f"{name} shapes": json.dumps(shapes)}
    text = "The capital of France is Paris, and the capital of Italy is"
    tokens = transformers.AutoTokenizer.from_pretrained(REAL)(text, return_tensors="pt").input_ids
    logits = models.from_pretrained(REAL, dtype=torch.float32)(tokens).logits
    arrays |= {"tokens": tokens, "logits": logits[..., ::STRIDE], "likeliest": logits.argmax(-1)}
    np.savez(pathlib.Path(__file__).with_name("llama.npz"), **arrays)


if __name__ == "__main__":
    main()
