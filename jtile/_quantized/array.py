"""`QuantizedArray`: codes and their scales, as one pytree."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding
from jax.typing import ArrayLike, DTypeLike

from jtile._quantized import checkpoints, foreign, formats, schemes, states
from jtile._quantized.formats import Block, BlockLike
from jtile._quantized.schemes import Parts, Scheme
from pallas_kernels.space import codes
from pallas_kernels.space.codes import Code


class QuantizedArray:
    """An array held as narrow codes: `(values - zero_points) * scales * tensor_scale`.

    Make one with `jtile.quantize` or `QuantizedArray.from_values`. Products and kernels take it
    in place of an array. It is a pytree; `vmap` and `scan` may map any axis before its block.
    """

    def __init__(self, scheme: Scheme, *parts: Any) -> None:
        """For jtile's own use. `parts` are the codes, scales, zero points and tensor scale."""
        if not isinstance(scheme, Scheme):
            raise TypeError(
                "QuantizedArray: make one with jtile.quantize or QuantizedArray.from_values."
            )
        self._scheme = scheme
        self._codes, self._scales, self._zeros, self._tensor = parts

    @classmethod
    def from_values(
        cls,
        values: ArrayLike,
        scales: ArrayLike,
        format: str,
        *,
        block: BlockLike = None,
        axis: int = -2,
        zero_points: ArrayLike | None = None,
        tensor_scale: ArrayLike | None = None,
        signed: bool | None = None,
        dtype: DTypeLike | None = None,
    ) -> QuantizedArray:
        """Packs values that were quantised elsewhere, as by GPTQ or AWQ.

        Args:
            values: One for each element: integers for the int formats, indices into the codebook
                for nf4, and floats for the rest (or for fp4, integers that are its bit patterns).
            scales: One for each block, with the axes of `values`. For mx formats, powers of two
                or their uint8 E8M0 patterns. A scalar is one scale for each matrix.
            format: As in `quantize`.
            block: As in `quantize`.
            axis: As in `quantize`.
            zero_points: Shaped like `scales`; for the int formats.
            tensor_scale: nvfp4's second scale: a scalar, or `[..., 1, 1]`.
            signed: Whether integers start below zero. By default they do, unless their dtype is
                unsigned, or is an integer one and there are zero points.
            dtype: What the array stands for; by default the scales' dtype, or else bfloat16.
        """
        scheme, parts = foreign.from_values(
            values, scales, format, block, axis, zero_points, tensor_scale, signed, dtype
        )
        return cls(scheme, *parts)

    @classmethod
    def from_checkpoint(
        cls, scheme: str, tensors: Mapping[str, ArrayLike], *, dtype: DTypeLike | None = None
    ) -> QuantizedArray:
        """One linear layer's weights, `[in, out]`, from the tensors of a published checkpoint.

        Args:
            scheme: "gptq", "gptq_v2", "awq", "compressed-tensors", "fp8" or "mxfp4".
            tensors: The layer's arrays as stored, by their suffixes, such as `qweight`. A bias and
                activations' scales are left unread. Any other tensor that is not known is refused.
            dtype: What the array stands for; by default the scales' 16-bit dtype, or bfloat16.
        """
        given = checkpoints.read(scheme, tensors)
        if dtype is None and given["scales"].dtype.itemsize != 2:
            dtype = jnp.bfloat16
        try:
            return cls.from_values(**given, dtype=dtype)
        except (TypeError, ValueError) as error:
            cause = str(error).removeprefix("from_values: ").replace("; check block= and axis=", "")
            raise type(error)(f"from_checkpoint: for {scheme}, once unpacked, {cause}") from None

    def to_state(self) -> dict[str, Any]:
        """A dictionary to store, with a format version and codes in plain row-major order."""
        self._require_uncast()
        return states.to_state(self._scheme, self.shape, self._parts)

    @classmethod
    def from_state(cls, state: Mapping[str, Any]) -> QuantizedArray:
        """Packs the result of `to_state` for the kernels."""
        scheme, parts = states.from_state(state)
        return cls(scheme, *parts)

    @property
    def format(self) -> str:
        return self._scheme.format

    @property
    def axis(self) -> int:
        """The axis that it was quantised along, counted from the end."""
        return self._scheme.axis

    @property
    def block(self) -> Block:
        """The extents of a block that shares a scale. None is a whole axis."""
        return formats.full(self._scheme.block, self.ndim)

    @property
    def dtype(self) -> np.dtype:
        """The dtype that it stands for, and that `dequantize` gives."""
        return self._scheme.dtype

    @property
    def ndim(self) -> int:
        rank = len(self._codes.shape)
        if rank < len(self._scheme.block):
            raise ValueError(
                f"QuantizedArray: an axis of its block {self._scheme.block} has been mapped or "
                "indexed away; map only the axes before those."
            )
        return rank

    @property
    def shape(self) -> tuple[int, ...]:
        shape = [self._codes.shape[self._order.index(dim)] for dim in range(self.ndim)]
        shape[self.axis] = shape[self.axis] * self._code.per_word - self._scheme.padding
        return tuple(shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        """The bytes of its codes and scales."""
        return sum(math.prod(x.shape) * x.dtype.itemsize for x in jax.tree.leaves(self))

    @property
    def values(self) -> jax.Array:
        """The number that each code stands for, before scaling, in float32."""
        return self._code.decode(self._unpacked())

    @property
    def scales(self) -> jax.Array:
        """One for each block, in float32."""
        return codes.factor(jnp.asarray(self._scales))

    @property
    def zero_points(self) -> jax.Array | None:
        """One for each block, for `values`, which are signed."""
        return None if self._zeros is None else jnp.asarray(self._zeros, jnp.float32)

    @property
    def tensor_scale(self) -> jax.Array | None:
        return self._tensor

    def astype(self, dtype: DTypeLike) -> QuantizedArray:
        """The same codes and scales, standing for another floating dtype."""
        dtype = schemes.require_floating("astype", dtype)
        return QuantizedArray(dataclasses.replace(self._scheme, dtype=dtype), *self._parts)

    def shardings(self, sharding: jax.P | NamedSharding) -> Any:
        """A sharding for each leaf, from one for the array: for `jax.device_put` or `shard_map`.

        With a mesh, an axis stays whole if its shards would cut a block or a group of codes.
        """
        spec = tuple(sharding.spec if isinstance(sharding, NamedSharding) else sharding)
        if len(spec) > self.ndim:
            raise ValueError(
                f"shardings: {sharding} has more axes than the array's shape {self.shape}."
            )
        entries = [*spec, *[None] * (self.ndim - len(spec))]
        if isinstance(sharding, NamedSharding):
            for dim, entry in enumerate(entries):
                devices = math.prod(sharding.mesh.shape[name] for name in jax.tree.leaves(entry))
                entries[dim] = None if self._units(dim) % devices else entry
        leaves: list[Any] = [
            jax.P(*(None if dim is None else entries[dim] for dim in dims)) for dims in self._dims
        ]
        if isinstance(sharding, NamedSharding):
            leaves = [sharding.update(spec=spec) for spec in leaves]
        return jax.tree.structure(self).unflatten(leaves)

    def __array__(self, *_: Any, **__: Any) -> NoReturn:
        raise TypeError(
            "QuantizedArray: it is not an array; multiply by it with jtile.matmul, "
            "or convert it with jtile.dequantize."
        )

    __matmul__ = __rmatmul__ = __array__

    def __repr__(self) -> str:
        if not hasattr(self._codes, "shape"):
            return f"QuantizedArray({self._scheme}, {self._parts})"
        return (
            f"QuantizedArray({self.format} as {self.dtype}{list(self.shape)}, block={self.block})"
        )

    @property
    def _code(self) -> Code:
        return self._scheme.code

    @property
    def _parts(self) -> Parts:
        return self._codes, self._scales, self._zeros, self._tensor

    @property
    def _order(self) -> list[int]:
        return codes.stored_order(self._code, self.axis, self.ndim)

    @property
    def _blocks(self) -> list[Block]:
        """The block of each leaf after the codes."""
        whole = formats.full(self._scheme.tensor_block(self.ndim), self.ndim)
        blocks = zip((self.block, self.block, whole), self._parts[1:], strict=True)
        return [block for block, part in blocks if part is not None]

    @property
    def _dims(self) -> list[list[int | None]]:
        """For each axis of each leaf, the array's axis that it follows, if any."""
        scales = zip(self._blocks, jax.tree.leaves(self)[1:], strict=True)
        return [
            list(self._order),
            *(
                [None if n != 1 == leaf.shape[dim] else dim for dim, n in enumerate(block)]
                for block, leaf in scales
            ),
        ]

    def _units(self, dim: int) -> int:
        """How many equal runs along an axis hold whole blocks and whole groups of codes."""
        size, extent = self.shape[dim], self.block[dim]
        unit = self._code.group if dim == self.axis % self.ndim else 1
        unit = math.lcm(unit, extent if extent is not None and extent < size else 1)
        return 1 if size % unit else size // unit

    def _require_uncast(self) -> None:
        """`tree.map` of `astype`, as mixed precision does it, rounds bit patterns to garbage."""
        wanted = self._code.dtype, formats.FORMATS[self.format].scale
        for name, leaf, dtype in zip(("codes", "scales"), self._parts, wanted, strict=False):
            if (
                leaf.dtype != dtype
                if dtype is not None
                else not jnp.issubdtype(leaf.dtype, jnp.floating)
            ):
                raise TypeError(
                    f"QuantizedArray: its {name} have been cast to {leaf.dtype}, and {self.format} "
                    f"keeps them as {'floats' if dtype is None else dtype}; leave its leaves "
                    "alone, and use its astype."
                )

    def _unpacked(self) -> jax.Array:
        self._require_uncast()
        return schemes.unpack(jnp.asarray(self._codes), self._scheme, self.ndim)

    def _packed(self) -> codes.Packed:
        """What a kernel is told of it."""
        self._require_uncast()
        leaves = [
            codes.Scales(*pair)
            for pair in zip(jax.tree.leaves(self)[1:], self._blocks, strict=True)
        ]
        zeros = None if self._zeros is None else leaves.pop(1)
        axis = self.axis % self.ndim
        return codes.Packed(self.shape, self.dtype, self._code, axis, self._codes, leaves, zeros)


def _with_keys(array: QuantizedArray) -> tuple[Sequence[Any], Scheme]:
    names = (f"codes_{array._scheme}", "scales", "zero_points", "tensor_scale")
    return list(zip(map(jax.tree_util.DictKey, names), array._parts, strict=True)), array._scheme


jax.tree_util.register_pytree_with_keys(
    QuantizedArray,
    _with_keys,
    lambda scheme, parts: QuantizedArray(scheme, *parts),
    lambda array: (array._parts, array._scheme),
)
