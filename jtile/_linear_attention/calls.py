"""The two public calls, and the checks of their arguments."""

from __future__ import annotations

import numbers
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jtile import _backends, _primitive
from jtile._backends import Backend
from jtile._linear_attention import plans
from jtile._linear_attention.operations import Recurrence
from jtile._products import calls
from jtile._reductions import launches, norms
from pallas_kernels.linear_attention.tokens import EPSILON


def gated_delta_rule(
    q: ArrayLike,
    k: ArrayLike,
    v: ArrayLike,
    g: ArrayLike | None,
    beta: ArrayLike,
    *,
    scale: ArrayLike | None = None,
    initial_state: ArrayLike | None = None,
    return_state: bool = False,
    segment_ids: ArrayLike | None = None,
    normalize_qk: bool = False,
    backend: Backend | None = None,
) -> Any:
    """The recurrence of Gated DeltaNet. Each head has a state `S`, and each token does this:

        S = exp(g) * S
        S = S + beta * outer(k, v - S.T @ k)
        out = scale * S.T @ q

    Args:
        q: Queries, `[batch, length, heads, dk]`.
        k: Keys, of the same shape. The recurrence diverges where `beta * |k|²` is over 2.
        v: Values, `[batch, length, value_heads, dv]`. Value head j reads key head
            `j // (value_heads / heads)`.
        g: The log of each token's decay, `[batch, length, value_heads]`; None for no decay.
        beta: How strongly each token is written, of the same shape.
        scale: By default `dk ** -0.5`.
        initial_state: `[batch, value_heads, dk, dv]`; by default zero. If it is donated and
            `return_state` is set, it is updated in place.
        return_state: Whether to give the last state too, in float32.
        segment_ids: Integers, `[batch, length]`. `S` is zeroed wherever they change.
        normalize_qk: Whether to divide each query and key by `sqrt(sum(x * x) + 1e-6)` first.
        backend: See `use_backend`.

    Returns:
        An array like `v`, or with `return_state` that and the state.
    """
    if beta is None:
        raise TypeError("gated_delta_rule: beta is None; give an array, or use linear_attention.")
    given = {"q": q, "k": k, "v": v, "g": g, "beta": beta, "scale": scale}
    given |= {"initial_state": initial_state, "segment_ids": segment_ids}
    return _call("gated_delta_rule", given, return_state, normalize_qk, backend)


def linear_attention(
    q: ArrayLike,
    k: ArrayLike,
    v: ArrayLike,
    g: ArrayLike | None = None,
    *,
    scale: ArrayLike | None = None,
    initial_state: ArrayLike | None = None,
    return_state: bool = False,
    segment_ids: ArrayLike | None = None,
    normalize_qk: bool = False,
    backend: Backend | None = None,
) -> Any:
    """Linear attention with a scalar decay, as in Mamba-2, RetNet and lightning attention:

        S = exp(g) * S + outer(k, v)
        out = scale * S.T @ q

    The arguments and results are those of `gated_delta_rule`.
    """
    given = {"q": q, "k": k, "v": v, "g": g, "scale": scale}
    given |= {"initial_state": initial_state, "segment_ids": segment_ids}
    return _call("linear_attention", given, return_state, normalize_qk, backend)


class _Call(NamedTuple):
    name: str
    scale: float | None
    returns_state: bool
    normalizes: bool
    backend: Backend | None


def _call(name: str, given: Any, returns_state: bool, normalizes: bool, backend: Any) -> Any:
    scale = float(given.pop("scale")) if isinstance(given["scale"], numbers.Real) else None
    given = {key: x for key, x in given.items() if x is not None or key in ("q", "k", "v")}
    if odd := [key for key, x in given.items() if isinstance(x, tuple | list | None)]:
        raise TypeError(f"{name}: {odd[0]} is {type(given[odd[0]]).__name__}; give one array.")
    given = dict(zip(given, calls.plain(name, *given.values()), strict=True))
    _check(name, given)
    backend = _backends.resolve(name, backend)
    return _apply(_Call(name, scale, bool(returns_state), bool(normalizes), backend), given)


@_primitive.jit(static=1)
def _apply(call: _Call, given: dict[str, jax.Array]) -> Any:
    q, v = given["q"], given["v"]
    wide, usual = launches.widened(v.dtype), max(q.shape[3], 1) ** -0.5
    arrays = {name: given[name] for name in "qkv"}
    gates = {"g": jnp.zeros(v.shape[:3], wide)} | {n: given[n] for n in ("g", "beta") if n in given}
    arrays |= {name: x if x.dtype == v.dtype else x.astype(wide) for name, x in gates.items()}
    # Chunked kernels put the norms into other operands, for which float16 lacks the range.
    is_short = isinstance(length := q.shape[1], int) and length <= plans.FEW_TOKENS
    is_normalised = call.normalizes and q.dtype == np.float16 and q.size != 0 and not is_short
    for name in "qk" if is_normalised else ():
        options = {"epsilon": EPSILON * usual**2, "backend": call.backend}
        arrays[name] = norms.rms_norm(arrays[name], np.float32(usual), **options)
    if (ids := given.get("segment_ids")) is not None:  # A new segment begins with a decay of zero.
        is_new = ids != jnp.concatenate([ids[:, :1], ids[:, :-1]], axis=1)
        arrays["g"] = jnp.where(is_new[..., None], -jnp.inf, arrays["g"])
    if "initial_state" in given:
        arrays["start"] = given["initial_state"].astype(wide)
    outputs = {"out": v.dtype} | ({"end": wide} if call.returns_state else {})
    operation = Recurrence(
        call.name,
        usual if call.scale is None else call.scale,
        call.normalizes and not is_normalised,
        q.shape[2] == 1,
        tuple(arrays),
        tuple(outputs),
        tuple(map(np.dtype, outputs.values())),
    )
    out, *end = _primitive.apply(call.backend, operation, *arrays.values())
    if "scale" in given:
        out = (out.astype(wide) * (given["scale"].astype(wide) / usual)).astype(out.dtype)
    return (out, *end) if end else out


def _check(name: str, given: dict[str, jax.Array]) -> None:
    q, k, v = map(given.__getitem__, "qkv")
    shapes = f"{name}: q, k and v have shapes {q.shape}, {k.shape} and {v.shape}"
    if q.ndim != 4 or v.ndim != 4 or q.shape != k.shape or q.shape[:2] != v.shape[:2]:
        raise ValueError(
            f"{shapes}; give q and k as [batch, length, heads, dk], and v as "
            "[batch, length, value_heads, dv]."
        )
    if q.shape[2] == 0 or v.shape[2] % q.shape[2]:
        raise ValueError(
            f"{shapes}; the {v.shape[2]} value heads must be a multiple "
            f"of the {q.shape[2]} key heads."
        )
    is_float = jnp.issubdtype(q.dtype, jnp.floating) and q.dtype.itemsize > 1
    if not (q.dtype == k.dtype == v.dtype and is_float):
        raise ValueError(
            f"{name}: q, k and v are {q.dtype}, {k.dtype} and {v.dtype}; "
            "cast them to one floating dtype of 16 bits or more."
        )
    batch, _, heads, dv = v.shape
    wanted = {
        **dict.fromkeys(("g", "beta"), ("[batch, length, value_heads]", v.shape[:3])),
        "initial_state": ("[batch, value_heads, dk, dv]", (batch, heads, q.shape[3], dv)),
        "segment_ids": ("[batch, length]", v.shape[:2]),
        "scale": ("one number", ()),
    }
    for key, (axes, shape) in wanted.items():
        if key in given and given[key].shape != shape:
            raise ValueError(
                f"{name}: {key} has shape {given[key].shape}; give {axes}, which is {shape} here."
            )
    if "segment_ids" in given and not jnp.issubdtype(given["segment_ids"].dtype, jnp.integer):
        raise ValueError(f"{name}: segment_ids is {given['segment_ids'].dtype}; give integers.")
