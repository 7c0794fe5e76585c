"""What the recurrent layers share: a short convolution, decay rates, a cache, and checkpoints.

A *group* is a key head and the value heads that read it. Wherever a parameter joins several kinds
of feature, each group's lie together, so that an even split of the parameter splits the groups.
"""

from __future__ import annotations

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
        draw = jax.random.uniform(rngs.params(), (size, features), param_dtype, -1, 1)
        self.kernel = nnx.Param(draw * size**-0.5)
        self.bias = nnx.Param(jnp.zeros(features, param_dtype)) if use_bias else nnx.data(None)

    def __call__(self, x: jax.Array, earlier: Any, ids: Any) -> tuple[jax.Array, jax.Array]:
        """On `[batch, length, groups, features]`. Also gives the next call's `earlier` tokens."""
        kernel = self.kernel[...].reshape(-1, *x.shape[2:]).astype(jnp.float32)
        length, back = x.shape[1], len(kernel) - 1
        if earlier is None:
            tokens = jnp.pad(x, ((0, 0), (back, 0), (0, 0), (0, 0)))
        else:
            tokens = jnp.concatenate([like(earlier, x).astype(x.dtype), x], axis=1)
        if ids is not None:  # Numbered anew, for an id may come back after a short segment.
            changes = (ids[:, 1:] != ids[:, :-1]).cumsum(axis=1)
            ids = jnp.pad(changes, ((0, 0), (back + 1, 0)))[..., None, None]

        def seen(window: slice, readers: slice) -> jax.Array:
            own = tokens[:, window]
            return own if ids is None else jnp.where(ids[:, window] == ids[:, readers], own, 0)

        total = 0 if self.bias is None else self.bias[...].reshape(1, 1, *x.shape[2:])
        for tap in range(back + 1):
            own = seen(slice(tap, tap + length), slice(back, None))
            total += kernel[None, tap : tap + 1] * own.astype(jnp.float32)
        return jax.nn.silu(total).astype(x.dtype), seen(slice(length, None), slice(-1, None))


class Mixer(nnx.Module):
    """A layer with `heads` states, each of `state_shape`, in `groups`."""

    cached_state: nnx.Cache[jax.Array] | None
    cached_tokens: nnx.Cache[jax.Array] | None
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
        self.cached_state, self.cached_tokens = nnx.data(None), nnx.data(None)

    def init_cache(self, input_shape: Sequence[int], dtype: DTypeLike = jnp.float32) -> None:
        """Starts new sequences for `decode=True`. Only the batch, `input_shape[0]`, matters.

        `dtype` is that of the convolution's last few inputs. The state is always float32.
        """
        batch, (size, features) = input_shape[0], self.conv.kernel.shape
        state = jnp.zeros((batch, *self.A_log.shape, *self._state_shape), jnp.float32)
        tokens = jnp.zeros((batch, size - 1, self._groups, features // self._groups), dtype)
        self.cached_state, self.cached_tokens = nnx.Cache(state), nnx.Cache(tokens)

    def set_view(self, decode: bool | None = None, batch_size: int | None = None) -> None:
        """For `nnx.view`. With `batch_size`, a layer that has no cache gets one."""
        self.decode = self.decode if decode is None else decode
        if self.decode and batch_size is not None and self.cached_state is None:
            self.init_cache((batch_size,))

    def _prepared(
        self, inputs: jax.Array, segment_ids: ArrayLike | None, decode: bool | None
    ) -> tuple[Callable[..., jax.Array], Callable[..., jax.Array]]:
        """Checks a call. Gives the convolution and a caller of the recurrence, on any cache."""
        name, state, tokens = type(self).__name__, self.cached_state, self.cached_tokens
        ids = None if segment_ids is None else jnp.asarray(segment_ids)
        if jnp.ndim(inputs) != 3 or (ids is not None and ids.shape != inputs.shape[:2]):
            raise ValueError(
                f"{name}: the inputs have shape {jnp.shape(inputs)}; give "
                "[batch, length, features], and any segment_ids as [batch, length]."
            )
        if not (self.decode if decode is None else decode):
            return (
                lambda x: self.conv(x, None, ids)[0],
                lambda call, *arrays: call(*arrays, segment_ids=ids),
            )
        if state is None or tokens is None or state.shape[0] != len(inputs):
            raise ValueError(
                f"{name}: decode=True needs a cache for a batch of {len(inputs)}; "
                "call init_cache(inputs.shape) first."
            )

        def convolve(x: jax.Array) -> jax.Array:
            out, last = self.conv(x, tokens[...], ids)
            tokens.set_value(last.astype(tokens.dtype))
            return out

        def recur(call: Callable[..., Any], *arrays: jax.Array) -> jax.Array:
            out, last = call(*arrays, segment_ids=ids, initial_state=state[...], return_state=True)
            state.set_value(last)
            return out

        return convolve, recur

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
            return tensor  # `_load` names the fault.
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
            value = jnp.asarray(values[key].T, x.dtype)
            x.set_value(jax.device_put(value, getattr(x.get_value(), "sharding", None)))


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
