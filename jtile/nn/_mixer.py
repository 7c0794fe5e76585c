"""What the recurrent layers share: a short convolution, decay rates, a cache, and checkpoints.

A *group* is a key head and the value heads that read it. Wherever a parameter joins several kinds
of feature, each group's lie together, so that an even split of the parameter splits the groups.
"""

from __future__ import annotations

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.typing import ArrayLike, DTypeLike

from jtile.nn._axes import spec_of

_TORCH_NAMES = (("conv.", "conv1d."), (".kernel", ".weight"), ("norm_scale", "norm.weight"))


class CausalConv(nnx.Module):
    """For each feature, a weighted sum of the last few tokens, and then SiLU. XLA fuses it."""

    bias: nnx.Param | None

    def __init__(
        self, size: int, features: int, use_bias: bool, param_dtype: DTypeLike, rngs: nnx.Rngs
    ) -> None:
        if size < 1:
            raise ValueError(f"conv_size is {size}; give at least 1, which is the token itself.")
        draw = jax.random.uniform(rngs.params(), (size, features), param_dtype, -1, 1)
        self.kernel = nnx.Param(draw * size**-0.5)
        self.bias = nnx.Param(jnp.zeros(features, param_dtype)) if use_bias else nnx.data(None)

    def __call__(
        self, x: jax.Array, earlier: jax.Array | None, is_new: jax.Array | None
    ) -> tuple[jax.Array, jax.Array]:
        """On `[batch, length, groups, features]`. Also gives the next call's `earlier` tokens.

        No token sees past one that `is_new`, `[batch, length]`.
        """
        kernel = self.kernel[...].reshape(-1, *x.shape[2:]).astype(jnp.float32)
        length, back = x.shape[1], len(kernel) - 1
        if earlier is None:
            tokens = jnp.pad(x, ((0, 0), (back, 0), (0, 0), (0, 0)))
        else:
            tokens = jnp.concatenate([like(earlier, x).astype(x.dtype), x], axis=1)
        windows = [slice(tap, tap + length) for tap in range(back + 1)]
        taps, last = [tokens[:, window] for window in windows], tokens[:, length:]
        if is_new is not None:
            segments = jnp.pad(is_new.cumsum(axis=1), ((0, 0), (back, 0)))[..., None, None]
            is_own = (segments[:, window] == segments[:, back:] for window in windows)
            taps = [jnp.where(own, tap, 0) for own, tap in zip(is_own, taps, strict=True)]
            last = jnp.where(segments[:, length:] == segments[:, -1:], last, 0)
        total = sum(kernel[None, n : n + 1] * tap.astype(jnp.float32) for n, tap in enumerate(taps))
        if self.bias is not None:
            total += self.bias[...].reshape(1, 1, *x.shape[2:]).astype(jnp.float32)
        return jax.nn.silu(total).astype(x.dtype), last


class RecurrentCache(nnx.Module):
    """The states; the convolution's last few inputs; and the last token's segment."""

    def __init__(self, state: jax.Array, tokens: jax.Array, segment: jax.Array) -> None:
        self.state, self.tokens, self.segment = map(nnx.Cache, (state, tokens, segment))


@dataclasses.dataclass(frozen=True)
class Pass:
    """One call of a layer. With a `cache`, each method goes on from it and updates it."""

    cache: RecurrentCache | None
    is_new: jax.Array | None  # Whether each token begins a segment.

    def convolve(self, conv: CausalConv, x: jax.Array) -> jax.Array:
        if self.cache is None:
            return conv(x, None, self.is_new)[0]
        out, last = conv(x, self.cache.tokens[...], self.is_new)
        self.cache.tokens.set_value(last.astype(self.cache.tokens.dtype))
        return out

    def recur(self, recurrence: Callable[..., Any], g: jax.Array, **arguments: Any) -> jax.Array:
        g = g if self.is_new is None else jnp.where(self.is_new[..., None], -jnp.inf, g)
        if self.cache is None:
            return recurrence(g=g, **arguments)
        state = self.cache.state
        out, last = recurrence(g=g, **arguments, initial_state=state[...], return_state=True)
        state.set_value(last)
        return out


class Mixer(nnx.Module):
    """A layer with `heads` states, each of `state_shape`, in `groups`."""

    cache: RecurrentCache | None
    conv: CausalConv

    def __init__(
        self, groups: int, heads: int, state_shape: tuple[int, int], decode: bool, rngs: nnx.Rngs
    ) -> None:
        if min(groups, heads) < 1 or heads % groups:
            raise ValueError(
                f"{type(self).__name__}: {heads} heads cannot be shared out among {groups} groups "
                "or key heads; give a multiple."
            )
        self._groups, self._state_shape, self.decode = groups, state_shape, decode
        # As both models start: rates from 1 to 16, and steps from 0.001 to 0.1.
        self.A_log = nnx.Param(jnp.log(jax.random.uniform(rngs.params(), (heads,), "f4", 1, 16)))
        steps = 10 ** jax.random.uniform(rngs.params(), (heads,), "f4", -3, -1)
        self.dt_bias = nnx.Param(jnp.log(jnp.expm1(steps)))
        self.cache = nnx.data(None)

    def init_cache(
        self, input_shape: Sequence[int], dtype: DTypeLike = jnp.float32, *, sharding: Any = None
    ) -> None:
        """Starts new sequences for `decode=True`. Layers may be stacked along leading axes.

        Args:
            input_shape: Only its first size, the batch, matters.
            dtype: That of the convolution's last few inputs. The state is always float32.
            sharding: On a mesh that is set, a `PartitionSpec` for the batch and the heads.
        """
        if not isinstance(input_shape, Sequence) or not input_shape:
            raise TypeError(f"init_cache: input_shape is {input_shape!r}; give (batch, ...).")
        (*stack, size, features), batch = self.conv.kernel.shape, input_shape[0]
        rows, heads = (*(sharding or ()), None, None)[:2]

        def zeros(dtype: Any, *axes: tuple[int, Any]) -> jax.Array:
            shape, spec = zip(*((n, None) for n in stack), (batch, rows), *axes, strict=True)
            x = jnp.zeros(shape, dtype)
            return x if sharding is None else jax.device_put(x, jax.P(*spec))

        self.cache = RecurrentCache(
            zeros(
                jnp.float32, (self.A_log.shape[-1], heads), *((n, None) for n in self._state_shape)
            ),
            zeros(dtype, (size - 1, None), (self._groups, heads), (features // self._groups, None)),
            zeros(jnp.int32),
        )

    def set_view(self, decode: bool | None = None, batch_size: int | None = None) -> None:
        """For `nnx.view`. With `batch_size`, a layer that has no cache gets one."""
        self.decode = self.decode if decode is None else decode
        if self.decode and batch_size is not None and self.cache is None:
            self.init_cache((batch_size,))

    def _begin(self, inputs: jax.Array, segment_ids: ArrayLike | None, decode: bool | None) -> Pass:
        name, decode = type(self).__name__, self.decode if decode is None else decode
        ids = None if segment_ids is None else jnp.asarray(segment_ids, jnp.int32)
        if jnp.ndim(inputs) != 3 or (ids is not None and ids.shape != inputs.shape[:2]):
            raise ValueError(
                f"{name}: the inputs have shape {jnp.shape(inputs)}; give "
                "[batch, length, features], and any segment_ids as [batch, length]."
            )
        cache = self.cache if decode else None
        if decode and (cache is None or cache.segment.shape != inputs.shape[:1]):
            raise ValueError(
                f"{name}: decode=True needs a cache for a batch of {len(inputs)}; "
                "call init_cache(inputs.shape) first."
            )
        if ids is None or not ids.size:
            return Pass(cache, None)
        first = ids[:, :1] if cache is None else like(cache.segment[...][:, None], ids)
        if cache is not None:
            cache.segment.set_value(ids[:, -1])
        return Pass(cache, ids != jnp.concatenate([first, ids[:, :-1]], axis=1))

    def _steps(self, dt: jax.Array) -> jax.Array:
        """Each token's and head's, from `[batch, length, groups, heads in a group]`."""
        return jax.nn.softplus(flat(dt).astype(jnp.float32) + self.dt_bias[...][None, None])

    def _log_decays(self, steps: jax.Array) -> jax.Array:
        return -jnp.exp(self.A_log[...].astype(jnp.float32))[None, None] * steps

    def _by_groups(self, tensor: Any, widths: Sequence[int]) -> np.ndarray:
        """A checkpoint's tensor, whose rows are one kind after another, with each group's together.

        `widths` are one group's rows of each kind.
        """
        ends = [self._groups * end for end in itertools.accumulate(widths)]
        if len(tensor) != ends[-1]:
            raise ValueError(
                f"{type(self).__name__}.load_checkpoint: a tensor has shape {tensor.shape}, where "
                f"this layer has {ends[-1]} features; build the layer with the model's sizes."
            )
        return self._side_by_side(*np.split(tensor, ends[:-1]))

    def _side_by_side(self, *parts: np.ndarray) -> np.ndarray:
        rows = [x.reshape(self._groups, -1, *x.shape[1:]) for x in parts]
        return np.concatenate(rows, axis=1).reshape(-1, *parts[0].shape[1:])

    def _load(self, tensors: Mapping[str, Any]) -> None:
        """Sets each parameter to the transpose of the tensor that PyTorch names alike."""
        name = f"{type(self).__name__}.load_checkpoint"
        own = {
            ".".join(map(str, p)): x for p, x in nnx.iter_graph(self) if isinstance(x, nnx.Param)
        }
        wanted = {functools.reduce(_renamed, _TORCH_NAMES, path): x for path, x in own.items()}
        if "out_proj.weight" not in wanted or self.A_log.ndim > 1:
            raise ValueError(f"{name}: this layer is quantised or stacked; load it before that.")
        if wanted.keys() != tensors.keys():
            raise ValueError(
                f"{name}: got the tensors {sorted(tensors)}, and this layer takes "
                f"{sorted(wanted)}; give one layer's, without their prefix, and build it with the "
                "model's biases."
            )
        values = {key: x[:, 0] if x.ndim == 3 else x for key, x in tensors.items()}
        for key, x in wanted.items():
            if values[key].T.shape != x.shape:
                raise ValueError(
                    f"{name}: {key} has shape {tensors[key].shape}, and this layer's parameter is "
                    f"{x.shape}, transposed; build the layer with the model's sizes."
                )
        for key, x in wanted.items():
            place = getattr(x.get_value(), "sharding", None)
            if isinstance(place, jax.NamedSharding) and not isinstance(
                place.mesh, jax.sharding.Mesh
            ):
                place = place.spec if not place.mesh.empty else None  # From `nnx.eval_shape`.
            x.set_value(jax.device_put(jnp.asarray(values[key].T, x.dtype), place))


def _renamed(path: str, names: tuple[str, str]) -> str:
    return path.replace(*names)


def like(x: jax.Array, other: jax.Array) -> jax.Array:
    """`x`, sharded on an explicit mesh as `other` is."""
    return x if spec_of(other) is None else jax.reshard(x, jax.typeof(other).sharding)


def split(x: jax.Array, widths: Sequence[int]) -> list[jax.Array]:
    return jnp.split(x, list(itertools.accumulate(widths[:-1])), axis=-1)


def grouped(x: jax.Array, groups: int) -> jax.Array:
    return x.reshape(*x.shape[:2], groups, x.shape[2] // groups)


def flat(x: jax.Array) -> jax.Array:
    return x.reshape(*x.shape[:2], math.prod(x.shape[2:]))


def heads(x: jax.Array, size: int) -> jax.Array:
    """From groups to heads of `size` features."""
    return grouped(flat(x), x.shape[2] * x.shape[3] // size)


def normalised(x: jax.Array, epsilon: float) -> jax.Array:
    x = x.astype(jnp.float32)
    return x * jax.lax.rsqrt(jnp.mean(x * x, axis=-1, keepdims=True) + epsilon)
