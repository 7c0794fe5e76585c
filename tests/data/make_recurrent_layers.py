"""Writes `recurrent_layers.npz`: tiny layers of the published models, with an input and its output.

It needs `torch` and `transformers` (5.27.1), whose definitions these are. The weights are random.
"""

import pathlib

import numpy as np
import torch
import transformers
from transformers import models

QWEN = {
    "hidden_size": 12,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 6,
}
MAMBA = {"hidden_size": 12, "n_groups": 2, "chunk_size": 16}
LAYERS = {
    "qwen3_next": models.qwen3_next.modeling_qwen3_next.Qwen3NextGatedDeltaNet(
        transformers.Qwen3NextConfig(**QWEN), 0
    ),
    "qwen3_5": models.qwen3_5.modeling_qwen3_5.Qwen3_5GatedDeltaNet(
        transformers.Qwen3_5TextConfig(**QWEN), 0
    ),
    "mamba2": models.mamba2.modeling_mamba2.Mamba2Mixer(
        transformers.Mamba2Config(
            **MAMBA,
            num_heads=4,
            head_dim=6,
            state_size=8,
            use_bias=True,
            time_step_limit=(0.5, 1.0),
        ),
        0,
    ),
    "nemotron_h": models.nemotron_h.modeling_nemotron_h.NemotronHMamba2Mixer(
        transformers.NemotronHConfig(
            **MAMBA, mamba_num_heads=4, mamba_head_dim=6, ssm_state_size=8
        ),
        0,
    ),
}

torch.manual_seed(0)
torch.set_grad_enabled(False)
arrays = {"inputs": torch.randn(1, 70, 12)}
for model, layer in LAYERS.items():
    for name, x in layer.named_parameters():
        arrays[f"{model}/{name}"] = x.normal_(-2 * (name == "A_log"), 0.5)
    arrays[model] = layer.eval()(arrays["inputs"])
np.savez(
    pathlib.Path(__file__).with_name("recurrent_layers.npz"),
    **{n: x.detach() for n, x in arrays.items()},
)
