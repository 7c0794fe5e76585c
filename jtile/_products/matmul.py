"""`matmul` and `gated_matmul`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike, DTypeLike

from jtile import _backends, _operands, _primitive
from jtile._backends import Backend
from jtile._operations import Signature
from jtile._products import calls, chains, epilogues, groups, semirings
from jtile._products.calls import Factor, Options
from jtile._products.epilogues import Function, Fused
from jtile._products.plans import MatmulPlan
from pallas_kernels.space.algebra import SUM_PROD, Semiring


def matmul(
    a: Factor,
    b: Factor,
    *,
    transpose_a: bool = False,
    transpose_b: bool = False,
    bias: ArrayLike | None = None,
    activation: Function | None = None,
    epilogue: Function | None = None,
    epilogue_args: Sequence[ArrayLike] = (),
    read_a: Function | None = None,
    read_b: Function | None = None,
    then: Factor | None = None,
    then_bias: ArrayLike | None = None,
    semiring: Semiring = SUM_PROD,
    out_dtype: DTypeLike | None = None,
    preferred_element_type: DTypeLike | None = None,
    out_format: str | None = None,
    out_block: int | None = None,
    precision: lax.PrecisionLike = None,
    plan: MatmulPlan | None = None,
    backend: Backend | None = None,
    out_sharding: Any = None,
) -> Any:
    """`epilogue(activation(read_a(a) @ read_b(b) + bias), *epilogue_args)`, in one kernel.

    Shapes, broadcasting and the result's dtype are those of the same expression in `jnp`. The
    functions may be any elementwise JAX functions, and see the sums in float32 (or int32).
    Either factor may be a `QuantizedArray`, or both.

    Args:
        a: `[..., m, k]`, or a vector `[k]`.
        b: `[..., k, n]`, or a vector `[k]`.
        transpose_a: Whether `a` is given as `[..., k, m]`.
        transpose_b: Whether `b` is given as `[..., n, k]`.
        bias: Anything that broadcasts to the result, usually `[n]`.
        activation: A function of one value, such as `jax.nn.gelu`.
        epilogue: A function of that value and of one element of each of `epilogue_args`.
        epilogue_args: Arrays that broadcast to the result: rows `[m, 1]`, columns `[n]`, or full.
        read_a: A function that `a` is read through. Its result is rounded to `a`'s dtype.
        read_b: The same for `b`.
        then: `[n, p]`. The call gives `hidden @ then + then_bias`, by a second kernel, where
            `hidden` is the expression above in the dtype of `a @ b`. The backward pass then has the
            activation's derivative in a kernel. `plan` is for the first product, and the `out_`
            keywords for the second.
        then_bias: The second product's `bias`.
        semiring: `MIN_PLUS`, `MAX_PLUS` or your own, in place of sums of products. It takes plain
            arrays, and none of the arguments above but the transposes.
        out_dtype: The result's dtype.
        preferred_element_type: `jnp.matmul`'s name for `out_dtype`. Give one of the two.
        out_format: Gives `quantize(result, out_format, block=out_block, axis=-1)` instead. For 8
            bits in blocks of 32, 64 or 128, the kernel does it.
        out_block: See `out_format`.
        precision: As in `lax`. By default float32 is multiplied as tf32; "highest" is true float32.
            Anything above the default sums fp8 products in float32.
        plan: How to cut up the work. By default one is chosen for the shapes and the device.
        backend: See `use_backend`.
        out_sharding: The result's sharding on an explicit mesh.

    Returns:
        `[..., m, n]`, or with `then`, `[..., m, p]`.
    """
    if out_dtype is not None and preferred_element_type is not None:
        raise TypeError("matmul: out_dtype and preferred_element_type mean the same; give one.")
    out_dtype = preferred_element_type if out_dtype is None else out_dtype
    options = Options(
        "matmul", out_dtype, precision, plan, backend, out_sharding, out_format, out_block, semiring
    )
    fused, arguments, is_chained = None, (), then is not None or then_bias is not None
    has_functions = activation or epilogue or read_a or read_b or len(epilogue_args)
    if bias is not None or has_functions or is_chained:
        if semiring != SUM_PROD:
            raise NotImplementedError(
                f"matmul: nothing is fused into a {semiring.name} product; apply the bias and the "
                "functions around the call."
            )
        functions = epilogues.Functions(activation, epilogue, (read_a, read_b))
        fused, arguments = epilogues.trace(options, functions, (a, b), bias, epilogue_args)
    first = (transpose_a, transpose_b), fused, a, (b,), arguments
    if not is_chained:
        return _matmul(options, *first)
    is_simple = activation is not None and not epilogue and len(arguments) == (bias is not None)
    return _chained(options, is_simple, first, then, then_bias)


def gated_matmul(
    x: Factor,
    w_gate: Factor,
    w_up: Factor,
    *,
    activation: Function,
    group_sizes: ArrayLike | None = None,
    then: Factor | None = None,
    then_bias: ArrayLike | None = None,
    out_dtype: DTypeLike | None = None,
    out_format: str | None = None,
    out_block: int | None = None,
    precision: lax.PrecisionLike = None,
    plan: MatmulPlan | None = None,
    backend: Backend | None = None,
    out_sharding: Any = None,
) -> Any:
    """`activation(x @ w_gate) * (x @ w_up)` in one kernel: with `jax.nn.silu`, SwiGLU.

    `x` is `[..., m, k]` and both weights are `[..., k, n]`, of one dtype. The keywords are as in
    `matmul`; a plan's tile is that of each of the two products. With `group_sizes`, they are
    `ragged_dot`s of `[m, k]` by `[g, k, n]`.
    """
    options = Options(
        "gated_matmul", out_dtype, precision, plan, backend, out_sharding, out_format, out_block
    )
    fused, arguments = epilogues.trace(
        options, epilogues.Functions(activation), (x, w_gate, w_up), None, ()
    )
    first = (False, False), fused, x, (w_gate, w_up), arguments, group_sizes
    if then is None and then_bias is None:
        return _matmul(options, *first)
    if group_sizes is not None:
        raise NotImplementedError(
            "gated_matmul: `then` takes no group_sizes; use jtile.moe, or a ragged_dot afterwards."
        )
    return _chained(options, not arguments, first, then, then_bias)


def _chained(options: Options, is_simple: bool, first: Any, weight: Any, bias: Any) -> Any:
    """`first` are the arguments of `_matmul`, whose epilogue `is_simple` if it suits `chains`."""
    if getattr(weight, "ndim", 0) != 2:
        what = f"has shape {weight.shape}" if hasattr(weight, "shape") else f"is {weight!r}"
        raise ValueError(
            f"{options.name}: `then` {what}; give a matrix [n, p], by which the result is "
            "multiplied before any then_bias is added."
        )

    def second(hidden: jax.Array, weight: Any, bias: Any) -> Any:
        (n, p), width = weight.shape, (1, *jnp.shape(bias))[-1] if bias is not None else 1
        if hidden.shape[-1:] != (n,) or width not in (1, p):
            raise ValueError(
                f"{options.name}: the first product gives {hidden.shape}, `then` is {(n, p)} and "
                f"then_bias is {width} wide; give [..., n], [n, p] and [p]."
            )
        keywords = {n: getattr(options, n) for n in ("precision", "backend", "out_sharding")}
        keywords |= {"out_format": options.out_format, "out_block": options.out_block}
        return matmul(hidden, weight, bias=bias, out_dtype=options.dtype, **keywords)

    dtype = calls.result_type(*calls.arrays(options.name, first[2], *first[3]))
    dtype = dtype if jnp.issubdtype(dtype, jnp.floating) and dtype.itemsize > 1 else None
    inner = Options(options.name, dtype, options.precision, options.plan, options.backend, None)
    if not is_simple or options.out_format:
        return second(_matmul(inner, *first), weight, bias)
    transposes, fused, a, weights, arguments = first[:5]
    signature, factors = _labelled(inner, transposes, a, weights)
    operation, operands = epilogues.fusion(inner, signature, fused, factors, arguments)
    (weight,), backend = (
        calls.arrays(options.name, weight),
        _backends.resolve(inner.name, inner.backend),
    )
    return chains.chained(backend, operation, operands, second, weight, bias)


@_primitive.jit(static=3)
def _matmul(
    options: Options,
    transposes: tuple[bool, bool],
    fused: Fused | None,
    a: Any,
    weights: Any,
    arguments: Any,
    sizes: Any = None,
) -> jax.Array:
    if sizes is not None:
        a, *weights = _factors(options.name, a, weights)
        sizes, (m, n, k, g) = groups.sizes_of(options.name, sizes), range(4)
        if a.ndim != 2 or sizes.ndim != 1 or weights[0].shape[:-1] != (*sizes.shape, a.shape[1]):
            raise ValueError(
                f"{options.name}: x, each weight and group_sizes have shapes {a.shape}, "
                f"{weights[0].shape} and {sizes.shape}; give [m, k], [g, k, n] and [g]."
            )
        assert fused is not None
        signature = Signature(((m, k), (g, k, n), (g,)), ((m, n),), frozenset({g}))
        return epilogues.contract(
            options, signature, fused, [a, *weights], arguments, sizes, ragged=m
        )
    signature, factors = _labelled(options, transposes, a, weights)
    if options.semiring != SUM_PROD:
        return semirings.contract(options, signature, *factors)
    if fused is None:
        return calls.contract(options, signature, *factors)
    return epilogues.contract(options, signature, fused, factors, arguments)


def _factors(call: str, a: Any, weights: Sequence[Any]) -> list[Any]:
    a, *weights = calls.arrays(call, a, *weights)
    if len({_operands.Types.of([w]) for w in weights}) > 1:
        described = " and ".join(
            repr(w) if _operands.is_quantized(w) else f"{w.dtype}{list(w.shape)}" for w in weights
        )
        raise ValueError(f"{call}: w_gate and w_up are {described}; they must be alike.")
    return [a, *weights]


def _labelled(
    options: Options, transposes: tuple[bool, bool], a: Any, weights: Sequence[Any]
) -> tuple[Signature, list[Any]]:
    """A dense product's labels, and its factors less the axes that they broadcast."""
    a, *weights = _factors(options.name, a, weights)
    signature, (left, right) = _signature(options.name, a.shape, weights[0].shape, *transposes)
    return signature, [
        _operands.squeezed(a, left),
        *(_operands.squeezed(w, right) for w in weights),
    ]


def _signature(
    call: str, a: tuple[int, ...], b: tuple[int, ...], transpose_a: bool, transpose_b: bool
) -> tuple[Signature, list[list[int]]]:
    """The labels of a broadcasting product, and each operand's broadcast axes, which have none."""
    names = ("x", "each weight") if call == "gated_matmul" else ("a", "b")
    shapes = f"{call}: {names[0]} has shape {a} and {names[1]} has shape {b}"
    if not a or not b:
        raise ValueError(f"{shapes}; each must have at least one axis. Scale with * instead.")
    batch = list(range(max(len(a), len(b)) - 2))
    m, n, k = range(len(batch), len(batch) + 3)

    def labelled(shape: tuple[int, ...], last: tuple[int, int]) -> dict[int, int]:
        return dict(
            zip([*batch, *last][-len(shape) :] if len(shape) > 1 else [k], shape, strict=True)
        )

    left, right = (
        labelled(a, (k, m) if transpose_a else (m, k)),
        labelled(b, (n, k) if transpose_b else (k, n)),
    )
    if left[k] != right[k]:
        raise ValueError(f"{shapes}; the contracted sizes {left[k]} and {right[k]} must be equal.")
    unequal = [x for x in batch if x in left and x in right and left[x] != right[x]]
    for x in unequal:
        if 1 not in (left[x], right[x]):
            raise ValueError(
                f"{shapes}; the batch sizes {left[x]} and {right[x]} must be equal, "
                "or one of them 1."
            )
    kept = tuple(
        tuple(x for x in sizes if x not in unequal or sizes[x] != 1) for sizes in (left, right)
    )
    out = tuple(x for x in (*batch, m, n) if x in left or x in right)
    dropped = [
        [i for i, x in enumerate(sizes) if x not in own]
        for sizes, own in zip((left, right), kept, strict=True)
    ]
    return Signature(kept, (out,)), dropped
