"""Reads one layer's weights as other libraries' checkpoints store them.

Each reader checks its tensors, unpacks them to `[..., in, out]`, and gives the arguments of
`QuantizedArray.from_values`.
"""

from __future__ import annotations

import dataclasses
import warnings
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NoReturn

import jax
import jax.core
import jax.numpy as jnp
import numpy as np

from pallas_kernels.space.indices import cdiv

type Arguments = dict[str, Any]

# These are not part of the weights: a bias, and what other libraries quantise activations by.
_UNREAD = {"bias", "input_scale", "input_zero_point", "input_global_scale", "activation_scale"}
_AWQ_PLACES = (0, 4, 1, 5, 2, 6, 3, 7)  # Where in its word each of eight columns lies.
_FP8 = {np.dtype(jnp.float8_e4m3fn): "fp8_e4m3", np.dtype(jnp.float8_e5m2): "fp8_e5m2"}
_FP8_BLOCK = 128


@dataclasses.dataclass
class _Layer:
    """The tensors that a reader has yet to take."""

    scheme: str
    left: dict[str, Any]
    names: Sequence[str]  # Of all that there were.

    def refuse(self, fault: str) -> NoReturn:
        raise ValueError(f"from_checkpoint: for {self.scheme}, {fault}.")

    def take(self, *names: str, dtypes: Collection[Any] = (), rank: int | None = None) -> Any:
        """The first of these tensors that there is."""
        if not (name := next((name for name in names if name in self.left), None)):
            self.refuse(
                f"there is no {' or '.join(names)} among {self.names}; give one layer's "
                "tensors by their own suffixes, and check the scheme"
            )
        x = self.left.pop(name)
        if (dtypes and x.dtype not in dtypes) or rank not in (None, x.ndim):
            wanted = " or ".join(str(np.dtype(each)) for each in dtypes) or "floats"
            self.refuse(
                f"{name} is {x.dtype}{list(x.shape)}; give it as stored, a matrix of {wanted}"
            )
        return jnp.asarray(x)

    def require_shape(self, name: str, x: Any, shape: Sequence[int]) -> None:
        if x.shape != tuple(shape):
            self.refuse(
                f"{name} has shape {x.shape}, and the other tensors need {tuple(shape)}; "
                "give them as stored, and check the scheme"
            )

    def bits(self, bits: float) -> int:
        if bits not in (2, 4, 8):
            self.refuse(f"the shapes give codes of {bits:g} bits; only 2, 4 and 8 are served")
        return int(bits)

    def block(self, size: int, count: int, index: str = "") -> int | None:
        """How many of `size` rows share each of `count` scales. The tensor `index` may say."""
        if index in self.left:
            groups = np.asarray(self.left.pop(index))
            self.require_shape(index, groups, [size])
            block = max(1, int((groups == 0).sum()))
            if (groups != np.arange(size) // block).any() or cdiv(size, block) != count:
                self.refuse(
                    f"{index} does not give rows to the {count} groups in order, as with act-order "
                    "(desc_act); use a checkpoint without that, or one with static groups"
                )
            return block if count > 1 else None
        # GPTQ's last group may be short, which would pass for groups of some odd size.
        is_odd = index == "g_idx" and (size // max(count, 1)).bit_count() > 1
        if count > 1 and (size % count or is_odd):
            remedy = "give g_idx" if is_odd else "check the scales' shape"
            self.refuse(f"{size} rows make no {count} groups of a usual size; {remedy}")
        return size // count if count > 1 else None


def _unpacked(words: jax.Array, bits: int, axis: int = -1) -> jax.Array:
    """Unsigned codes, the first of which is in a word's low bits."""
    words = jnp.moveaxis(words, axis, -1)
    shifts = jnp.arange(0, 8 * words.dtype.itemsize, bits, dtype=words.dtype)
    with jax.numpy_rank_promotion("allow"):
        codes = (words[..., None] >> shifts).astype(jnp.uint8) & (2**bits - 1)
    return jnp.moveaxis(codes.reshape(*words.shape[:-1], -1), -1, axis)


def _unsigned(codes: jax.Array, scales: Any, zeros: Any, bits: int, block: Any) -> Arguments:
    """Zero points that are all in the middle are dropped, which makes products faster."""
    given, middle = {"scales": scales, "format": f"int{bits}", "block": block}, 2 ** (bits - 1)
    if zeros is None or (zeros == middle).all():
        return given | {"values": (codes - middle).astype(jnp.int8)}
    return given | {"values": codes, "zero_points": zeros}


def _by_words(layer: _Layer) -> tuple[jax.Array, jax.Array, jax.Array, int]:
    """What GPTQ and AWQ share: packed codes, unpacked zero points, scales, and a code's bits."""
    words, zeros = (layer.take(name, dtypes=[np.int32], rank=2) for name in ("qweight", "qzeros"))
    scales = layer.take("scales", rank=2)
    bits = layer.bits(32 * zeros.shape[1] / max(1, scales.shape[1]))
    layer.require_shape("qzeros", zeros, [len(scales), zeros.shape[1]])
    return words, _unpacked(zeros, bits), scales, bits


def _gptq(layer: _Layer) -> Arguments:
    words, zeros, scales, bits = _by_words(layer)
    layer.require_shape("qweight", words, [len(words), scales.shape[1]])
    if layer.scheme == "gptq":  # Version 1 stores each zero point less one.
        zeros = (zeros + 1) & (2**bits - 1)
        if not zeros.all():
            warnings.warn(
                "from_checkpoint: a zero point is 0, which GPTQ's version 1 cannot store without "
                "harm to its neighbours; prefer a gptq_v2 checkpoint.",
                stacklevel=4,
            )
    codes = _unpacked(words, bits, axis=0)
    return _unsigned(codes, scales, zeros, bits, layer.block(len(codes), len(scales), "g_idx"))


def _awq(layer: _Layer) -> Arguments:
    words, zeros, scales, bits = _by_words(layer)
    if bits != 4:
        layer.refuse(f"the shapes give codes of {bits} bits; only the 4-bit GEMM version is served")
    layer.require_shape("qweight", words, [len(words), scales.shape[1] // 8])
    codes, zeros = (
        x.reshape(len(x), -1, 8)[..., np.array(_AWQ_PLACES)].reshape(len(x), -1)
        for x in (_unpacked(words, bits), zeros)
    )
    return _unsigned(codes, scales, zeros, bits, layer.block(len(codes), len(scales)))


def _transposed(layer: _Layer, scales: jax.Array) -> jax.Array:
    if scales.ndim > 2:
        layer.refuse(f"the scales have shape {scales.shape}; give one layer's, as a matrix at most")
    return jnp.atleast_2d(scales.T)


def _scaled_bytes(layer: _Layer) -> Arguments:
    """8-bit codes `[out, in]`, with a scale for the matrix, each row, each group or each block."""
    formats = _FP8 | ({} if layer.scheme == "fp8" else {np.dtype(np.int8): "int8"})
    codes = layer.take("weight", dtypes=formats, rank=2).T
    scales = layer.take(
        "weight_scale_inv", "weight_scale"
    )  # Despite its name, the first is a factor.
    scales = _transposed(layer, scales)
    if scales.dtype == np.uint8:
        scales = scales.view(jnp.float8_e8m0fnu)
    block = (_FP8_BLOCK,) * 2
    if scales.shape != tuple(cdiv(size, _FP8_BLOCK) for size in codes.shape):
        block = tuple(map(layer.block, codes.shape, scales.shape))
    given = {"values": codes, "scales": scales, "format": formats[codes.dtype], "block": block}
    if "weight_zero_point" in layer.left and (zeros := layer.take("weight_zero_point")).any():
        given |= {"zero_points": zeros.T.reshape(scales.shape), "signed": True}
    return given


def _compressed_tensors(layer: _Layer) -> Arguments:
    if "weight" in layer.left:
        return _scaled_bytes(layer)
    words = layer.take("weight_packed", dtypes=[np.int32, np.uint8], rank=2)
    scales = layer.take("weight_scale")
    scales = _transposed(layer, scales)
    if words.dtype == np.uint8:
        given = {"values": _unpacked(words, 4).T, "scales": scales, "format": "mxfp4"}
        if scales.dtype == np.uint8:
            return given
        return given | {"format": "nvfp4", "tensor_scale": 1 / layer.take("weight_global_scale")}
    columns, rows = layer.take("weight_shape").tolist()  # Ours is the transpose.
    fitting = (bits for bits in (2, 4, 8) if cdiv(rows * bits, 32) == words.shape[1])
    bits = next(fitting, None) or layer.bits(32 * words.shape[1] / rows)
    layer.require_shape("weight_packed", words, [columns, words.shape[1]])
    zeros = None
    if "weight_zero_point" in layer.left:
        zeros = layer.take("weight_zero_point", dtypes=[np.int32], rank=2)
        layer.require_shape("weight_zero_point", zeros, [cdiv(columns * bits, 32), len(scales)])
        zeros = _unpacked(zeros, bits, axis=0)[:columns].T
    block = layer.block(rows, len(scales), "weight_g_idx"), layer.block(columns, scales.shape[1])
    return _unsigned(_unpacked(words, bits)[:, :rows].T, scales, zeros, bits, block)


def _mxfp4(layer: _Layer) -> Arguments:
    blocks, scales = (layer.take(name, dtypes=[np.uint8]) for name in ("blocks", "scales"))
    layer.require_shape("blocks", blocks, [*[1] * (2 - scales.ndim), *scales.shape, 16])
    codes = _unpacked(blocks, 4).reshape(*scales.shape[:-1], -1)
    return {"values": codes.mT, "scales": scales.mT, "format": "mxfp4"}


_READERS: dict[str, Callable[[_Layer], Arguments]] = {
    "gptq": _gptq,
    "gptq_v2": _gptq,
    "awq": _awq,
    "compressed-tensors": _compressed_tensors,
    "fp8": _scaled_bytes,
    "mxfp4": _mxfp4,
}


def read(scheme: str, tensors: Mapping[str, Any]) -> Arguments:
    if not isinstance(scheme, str) or scheme not in _READERS:
        raise ValueError(
            f"from_checkpoint: unknown scheme {scheme!r}; choose from {', '.join(_READERS)}."
        )
    if not isinstance(tensors, Mapping) or not all(hasattr(x, "ndim") for x in tensors.values()):
        raise TypeError("from_checkpoint: give the tensors as a mapping from suffixes to arrays.")
    if any(isinstance(x, jax.core.Tracer) for x in tensors.values()):
        raise TypeError(
            "from_checkpoint: it checks the tensors' values, so they cannot be traced; read each "
            "matrix outside jit and vmap, and join several with jax.tree.map and jnp.stack."
        )
    layer = _Layer(
        scheme, {name: x for name, x in tensors.items() if name not in _UNREAD}, sorted(tensors)
    )
    arguments = _READERS[scheme](layer)
    if layer.left:
        layer.refuse(
            f"nothing reads {sorted(layer.left)}, which may change what the weights mean; "
            "check the scheme"
        )
    return arguments
