"""Converts the weights of a model's linear layers to a quantised format.

A layer keeps its class and its `__call__`. Its kernel is replaced, and so are the two hooks that
Flax passes a kernel through: `promote_dtype` and the product.
"""

from __future__ import annotations

import dataclasses
import functools
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx, serialization
from jax import lax
from jax.sharding import NamedSharding

import jtile
from jtile.nn import _checkpoints as checkpoints
from jtile.nn._axes import joined
from jtile.nn._linear import Linear
from jtile.nn._moe import Experts, MoE
from jtile.nn._promotion import extended

_LAYERS = (nnx.Linear, nnx.LinearGeneral, nnx.Einsum, Experts)
_PLAIN_PRODUCTS = (None, lax.dot_general, jnp.einsum)

if not serialization.is_serializable(jtile.QuantizedArray):
    serialization.register_serialization_state(
        jtile.QuantizedArray, checkpoints.to_leaves, checkpoints.from_leaves
    )


class _LeafwiseVariable(nnx.Variable[jtile.QuantizedArray]):
    """Flax takes a variable for one array. This passes what Flax gives it on to each leaf."""

    def replace(self, *values: Any, **updates: Any) -> Any:
        return super().replace(*map(self._for_each_leaf, values), **updates)

    def set_value(self, value: Any, **keywords: Any) -> None:
        super().set_value(self._for_each_leaf(value), **keywords)

    def set_raw_value(self, value: Any, **keywords: Any) -> None:
        super().set_raw_value(self._for_each_leaf(value), **keywords)

    def _for_each_leaf(self, value: Any) -> Any:
        q = self.get_raw_value()
        if isinstance(value, Mapping):  # From `nnx.update`, after a restore with no target.
            return checkpoints.from_leaves(q, value)
        if isinstance(value, jax.ShapeDtypeStruct):  # From `nnx.eval_shape` or `nnx.as_abstract`.
            return checkpoints.with_sharding(q, value.sharding)
        if isinstance(value, jax.P):  # From `nnx.get_partition_spec`, which is given no mesh.
            own = getattr(getattr(jax.tree.leaves(q)[0], "sharding", None), "mesh", None)
            mesh = self.get_metadata("mesh", None) or own or jax.sharding.get_abstract_mesh()
            if not set(jax.tree.leaves(tuple(value))) <= set(mesh.axis_names):
                return q.shardings(value)
            return jax.tree.map(lambda x: x.spec, q.shardings(NamedSharding(mesh, value)))
        return value


class QuantizedKernel(_LeafwiseVariable):
    """Holds a layer's `QuantizedArray`. It is no `nnx.Param`, so it is not trained."""

    @property
    def sharding(self) -> Any:
        """Each leaf's, or None if no leaf has one, so that `nnx.eval_shape` gives them one."""
        shardings = jax.tree.map(lambda leaf: getattr(leaf, "sharding", None), self.get_value())
        return shardings if jax.tree.leaves(shardings) else None

    def __getitem__(self, key: Any) -> Any:
        if key is not ...:
            raise TypeError(
                "QuantizedKernel: codes cannot be indexed; index jtile.dequantize(kernel[...])."
            )
        return self.get_value()

    def __setitem__(self, key: Any, value: Any) -> None:
        if key is not ... or not isinstance(value, jtile.QuantizedArray):
            raise TypeError(
                "QuantizedKernel: only all of it can be set; use kernel[...] = jtile.quantize(...)."
            )
        if value.shape != self.get_value().shape:
            raise ValueError(
                f"QuantizedKernel: it has shape {self.get_value().shape}, and the new array has "
                f"shape {value.shape}; give one of the same."
            )
        self.set_value(value)


def quantize[M: nnx.Module](
    model: M,
    format: str,
    *,
    block: int | Sequence[int | None] | None = None,
    zero_point: bool = False,
    filter: nnx.filterlib.Filter = ...,
    embeddings: bool = False,
) -> M:
    """A copy of `model` whose linear layers hold quantised weights and run on jtile's kernels.

    It converts Flax's and jtile's `Linear`, `LinearGeneral` and `Einsum`, and the experts of an
    `MoE` but not its router. Layers that are already quantised stay as they are.

    Args:
        model: Any NNX module, real or abstract. Layers may be stacked along leading axes, as by
            `nnx.vmap`.
        format: As in `jtile.quantize`.
        block: As in `jtile.quantize`, along the axis that each layer contracts.
        zero_point: As in `jtile.quantize`.
        filter: An NNX filter on each layer and its path, such as
            `nnx.Not(nnx.PathContains("head"))`.
        embeddings: Whether to convert each `nnx.Embed` too, along its features. A head that is tied
            to one is then quantised, whether it is `attend` or a product of jtile's.
    """
    if not isinstance(model, nnx.Module):
        raise TypeError(f"nn.quantize: got a {type(model).__name__}; give an nnx.Module.")
    model, is_wanted = nnx.clone(model), nnx.filterlib.to_predicate(filter)
    nodes = list(nnx.iter_graph(model))
    routers = {id(x.router) for _, x in nodes if isinstance(x, MoE)}
    layers: list[tuple[Any, Any, Any]] = [
        (path, x, x.kernel)
        for path, x in nodes
        if _has_weights(x) and id(x) not in routers and is_wanted(path, x)
    ]
    tables = [(path, x, x.embedding) for path, x in nodes if embeddings and type(x) is nnx.Embed]
    layers += [each for each in tables if is_wanted(*each[:2])]
    if not layers:
        raise ValueError(
            f"nn.quantize: this {type(model).__name__} has no Linear, LinearGeneral, Einsum or MoE "
            "that passes the filter and is not yet quantised; check filter=, give "
            "embeddings=True for an Embed, or apply jtile.quantize to the weights yourself."
        )
    encode = functools.partial(jtile.quantize, format=format, block=block, zero_point=zero_point)
    converted: dict[Any, QuantizedKernel] = {}  # Tied kernels stay tied.
    for path, layer, kernel in layers:
        name = ".".join(map(str, path)) or type(layer).__name__
        runs, axis = _adapt(name, layer)
        dtype = jnp.dtype(kernel.dtype if layer.dtype is None else layer.dtype)
        key = id(kernel), dtype, runs, axis
        if key not in converted:
            try:
                converted[key] = _convert(kernel, dtype, runs, functools.partial(encode, axis=axis))
            except (TypeError, ValueError) as error:
                cause = str(error).removeprefix("quantize: ")
                raise type(error)(f"nn.quantize: for {name}, {cause}") from None
        setattr(layer, "embedding" if isinstance(layer, nnx.Embed) else "kernel", converted[key])
    return model


def _convert(
    kernel: Any, dtype: Any, runs: tuple[int, ...], encode: Callable[..., Any]
) -> QuantizedKernel:
    """Encodes a kernel, after making one axis of each of the `runs` of its last axes."""

    def convert(weights: Any) -> jtile.QuantizedArray:
        weights = jnp.asarray(weights, dtype)
        return encode(joined(weights, *runs) if runs else weights)

    def joined_spec(spec: Any) -> tuple[Any, ...]:
        """A joined axis is split as the first of its parts that is split at all."""
        entries = [*spec, *[None] * (kernel.ndim - len(spec))]
        ends = itertools.accumulate(runs, initial=kernel.ndim - sum(runs))
        firsts = (next(filter(None, entries[a:b]), None) for a, b in itertools.pairwise(ends))
        return (*entries[: kernel.ndim - sum(runs)], *firsts) if runs else tuple(spec)

    weights = kernel.get_value()
    if isinstance(weights, jax.ShapeDtypeStruct):
        with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ())):
            q = jax.eval_shape(convert, jax.ShapeDtypeStruct(weights.shape, weights.dtype))
        sharding = weights.sharding
        if isinstance(sharding, NamedSharding):
            sharding = sharding.update(spec=jax.P(*joined_spec(sharding.spec)))
        q = checkpoints.with_sharding(q, sharding)
    else:
        q = convert(kernel[...])
    metadata = kernel.get_metadata(exclude_required=True)
    metadata.pop("optimizer_sharding", None)
    if metadata.get("mesh") is None:  # `nnx.as_abstract` would take None for the mesh.
        metadata.pop("mesh", None)
    annotation = metadata.pop("out_sharding", None)
    converted = QuantizedKernel(q, **metadata)
    if isinstance(annotation, tuple | list | jax.P):
        # Set afterwards, because the constructor would apply it to every leaf as it stands.
        converted.set_metadata(out_sharding=joined_spec(annotation))
    return converted


def _has_weights(layer: Any) -> bool:
    if not isinstance(layer, _LAYERS) or isinstance(layer.kernel, QuantizedKernel):
        return False
    return not isinstance(layer, nnx.Einsum) or bool(_contracted(layer))


def _contracted(layer: nnx.Einsum) -> list[int]:
    """The kernel's axes that are summed against the input, counted from the end."""
    inputs, kernel, outputs = layer.einsum_str.replace("->", ",").split(",")
    kernel = kernel.replace("...", "." * (len(layer.kernel_shape) - len(kernel) + 3))
    summed = set(inputs) - set(outputs) - {"."}
    return [dim - len(kernel) for dim, label in enumerate(kernel) if label in summed]


def _adapt(name: str, layer: Any) -> tuple[tuple[int, ...], int]:
    """Readies a layer for a quantised kernel. Gives the runs to join, and the contracted axis."""
    layer.promote_dtype = extended(layer.promote_dtype)
    if isinstance(layer, nnx.Embed):
        object.__setattr__(layer, "__class__", _QuantizedEmbed)
        return (), -1
    weights, runs, axis = layer.kernel, (), -2
    if isinstance(layer, nnx.Einsum):
        _require_shape(name, weights, layer.kernel_shape)
        axis = max(_contracted(layer), key=weights.shape.__getitem__)
        layer.einsum_op = _product(name, layer.einsum_op, jtile.einsum)
    elif isinstance(layer, nnx.LinearGeneral):
        _require_shape(name, weights, (*layer.in_features, *layer.out_features))
        runs = len(layer.in_features), len(layer.out_features)
        product = _product(name, layer.dot_general_cls or layer.dot_general, jtile.dot_general)
        layer.dot_general = _OnMatrices(product, layer.out_features)
    else:
        _require_shape(name, weights, (layer.in_features, layer.out_features))
    if isinstance(layer, nnx.Linear):
        layer.dot_general = _product(name, layer.dot_general, jtile.dot_general)
        if type(layer) is nnx.Linear:  # jtile's adds the bias in the kernel.
            object.__setattr__(layer, "__class__", Linear)
        if isinstance(layer, Linear):
            layer.fp8 = False
    return runs, axis


def _require_shape(name: str, weights: Any, shape: Sequence[int]) -> None:
    if weights.shape[-len(shape) :] != tuple(shape):
        raise ValueError(
            f"nn.quantize: the kernel of {name} has shape {weights.shape}, which does not end in "
            f"{tuple(shape)}; stack layers along leading axes."
        )


def _product(name: str, given: Any, ours: Callable[..., Any]) -> Callable[..., Any]:
    if given in _PLAIN_PRODUCTS:
        return ours
    if (given.func if isinstance(given, functools.partial) else given) is not ours:
        raise ValueError(
            f"nn.quantize: {name} multiplies with {given!r}, which may not take quantised weights; "
            f"give it jtile.{ours.__name__}, or leave it out with filter=."
        )
    return given


class _QuantizedEmbed(nnx.Embed):
    def __call__(self, inputs: jax.Array, out_sharding: Any = None) -> jax.Array:
        """Only the rows that are looked up are decoded. As in Flax, one past the table is NaN."""
        table: Any = self.promote_dtype((self.embedding[...],), dtype=self.dtype)[0]
        count = self.num_embeddings
        if table.block[0] != 1:
            table = jtile.dequantize(table)
            return table.at[inputs].get(mode="fill", out_sharding=out_sharding)
        ids = jnp.expand_dims(jnp.where(inputs < 0, inputs + count, inputs), -1)
        spec = out_sharding and jax.P(
            *tuple(getattr(out_sharding, "spec", out_sharding))[: ids.ndim - 1]
        )
        rows = jax.tree.map(lambda x: x.at[ids].get(mode="clip", out_sharding=spec), table)
        rows = jnp.where((ids >= 0) & (ids < count), jtile.dequantize(rows)[..., 0, :], jnp.nan)
        return rows if out_sharding is None else jax.reshard(rows, out_sharding)

    def attend(self, query: jax.Array, out_sharding: Any = None) -> jax.Array:
        query, table = self.promote_dtype((query, self.embedding[...]), dtype=self.dtype)
        return jtile.matmul(query, table, transpose_b=True, out_sharding=out_sharding)


@dataclasses.dataclass(frozen=True)
class _OnMatrices:
    """The `dot_general` of a `LinearGeneral` whose kernel has become `[*batch, k, n]`."""

    product: Callable[..., Any]
    out_features: tuple[int, ...]

    def __call__(
        self, x: jax.Array, kernel: Any, numbers: Any, *, out_sharding: Any = None, **keywords: Any
    ) -> jax.Array:
        (summed, _), (batch, leading) = numbers
        free = [dim for dim in range(x.ndim) if dim not in (*batch, *summed)]
        x = joined(jnp.transpose(x, (*batch, *free, *summed)), len(summed))
        if out_sharding is not None:  # The joined axis is split as the first of its parts is.
            spec = getattr(out_sharding, "spec", out_sharding)
            keywords["out_sharding"] = jax.P(*tuple(spec)[: x.ndim])
        numbers = ((x.ndim - 1,), (len(batch),)), (leading, leading)
        y = self.product(x, kernel, numbers, **keywords)
        return lax.reshape(y, (*y.shape[:-1], *self.out_features), out_sharding=out_sharding)
