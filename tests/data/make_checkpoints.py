"""Writes `checkpoints.safetensors`: small layers that each scheme's makers have packed.

Beside each layer's tensors is `expected`, which is `[in, out]` by the makers' own reader. It needs
torch, transformers, compressed-tensors 0.21.0, and the sources of auto-gptq 0.7.1, autoawq 0.2.7
and gpt-oss 0.0.9 on the path. Their packages are not imported whole, for they need a GPU.
"""

import importlib.util
import pathlib
import runpy
import types

import safetensors.torch
import torch
from compressed_tensors import compressors, quantization
from transformers.integrations import finegrained_fp8

K, N, GROUP = 128, 32, 64


def source(package, path):
    folder = pathlib.Path(importlib.util.find_spec(package).origin).parent
    return types.SimpleNamespace(**runpy.run_path(str(folder / path)))


def rounded(bits):
    """A layer whose weights are exactly on a grid, with the grid's scales and zero points."""
    scales = (2.0 ** torch.randint(-6, -2, (N, K // GROUP))).half()
    zeros = torch.randint(1, 2**bits, scales.shape).half()
    codes = torch.randint(0, 2**bits, (N, K)) - zeros.repeat_interleave(GROUP, 1)
    linear = torch.nn.Linear(K, N, bias=False).half()
    linear.weight.data = codes * scales.repeat_interleave(GROUP, 1)
    return linear, scales, zeros


def gptq(bits):
    linear, scales, zeros = rounded(bits)
    packer = source("auto_gptq", "nn_modules/qlinear/qlinear_cuda_old.py").QuantLinear
    layer = packer(bits, GROUP, K, N, False)
    layer.pack(linear, scales, zeros, None)
    return {**layer.state_dict(), "expected": layer(torch.eye(K).half())}


def awq():
    reader = source("awq", "utils/packing_utils.py")
    words, zeros = (torch.randint(-(2**31), 2**31, (n, N // 8)).int() for n in (K, K // GROUP))
    scales = rounded(4)[1].T
    expected = reader.dequantize_gemm(words, zeros, scales, 4, GROUP)
    return {"qweight": words, "qzeros": zeros, "scales": scales, "expected": expected}


def compressed(compressor, shape, extra=None, **arguments):
    weights = quantization.QuantizationArgs(**arguments)
    scheme = quantization.QuantizationScheme(targets=["Linear"], weights=weights)
    state = {"weight": torch.randn(N, K), "weight_scale": 2.0 ** torch.randint(-3, 0, shape)}
    if not weights.symmetric:
        state["weight_zero_point"] = torch.randint(-4, 4, shape).char()
    stored = compressor.compress(state | (extra or {}), scheme)
    return {**stored, "expected": compressor.decompress(stored, scheme)["weight"].T}


def fp8():
    codes, scales = torch.randn(128, 256).to(torch.float8_e4m3fn), torch.tensor([[0.5, 0.125]])
    expected = finegrained_fp8.Fp8Dequantize(None)._dequantize_one(codes, scales)
    return {"weight": codes, "weight_scale_inv": scales, "expected": expected.T}


def mxfp4():
    stored = {"blocks": torch.randint(0, 256, (2, 8, 3, 16)).byte()}
    stored["scales"] = torch.randint(120, 130, (2, 8, 3)).byte()
    checkpoint = types.SimpleNamespace(tensor_name_to_file=stored, _get_tensor=stored.get)
    read = source("gpt_oss", "torch/weights.py").Checkpoint._get_mxfp4_tensor
    return {**stored, "expected": read(checkpoint, "blocks", "scales").mT}


torch.manual_seed(0)
torch.set_grad_enabled(False)
packed, plain = compressors.PackedQuantizationCompressor, compressors.NaiveQuantizationCompressor
FP4 = {"num_bits": 4, "type": "float"}
LAYERS = {
    **{f"gptq/{bits}": gptq(bits) for bits in (2, 4, 8)},
    "awq/4": awq(),
    "compressed-tensors/w4": compressed(packed, (N, 2), num_bits=4, group_size=GROUP),
    "compressed-tensors/w4_asymmetric": compressed(
        packed, (N, 2), num_bits=4, group_size=GROUP, symmetric=False
    ),
    "compressed-tensors/w8": compressed(packed, (N, 1), num_bits=8, strategy="channel"),
    "compressed-tensors/int8": compressed(plain, (N, 1), strategy="channel", symmetric=False),
    "compressed-tensors/fp8": compressed(plain, (1,), type="float"),
    "compressed-tensors/nvfp4": compressed(
        compressors.NVFP4PackedCompressor,
        (N, K // 16),
        {"weight_global_scale": torch.tensor([4.0])},
        **FP4,
        group_size=16,
        strategy="tensor_group",
    ),
    "compressed-tensors/mxfp4": compressed(
        compressors.MXFP4PackedCompressor,
        (N, K // 32),
        **FP4,
        group_size=32,
        scale_dtype=torch.uint8,
    ),
    "fp8/block": fp8(),
    "mxfp4/experts": mxfp4(),
}
tensors = {
    f"{layer}/{name}": (x.half() if name == "expected" else x).contiguous()
    for layer, own in LAYERS.items()
    for name, x in own.items()
}
safetensors.torch.save_file(tensors, pathlib.Path(__file__).with_name("checkpoints.safetensors"))
