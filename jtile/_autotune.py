"""`autotune`: measures plans for the jtile calls in a function, and keeps the fastest."""

from __future__ import annotations

import dataclasses
import functools
import statistics
import timeit
import warnings
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import tqdm

from jtile import _dispatch, _explain, _operands, _tuning_file
from jtile._operations import Operation
from jtile._quantized import conversions
from jtile._targets import Target
from pallas_kernels.targets import hopper

_ROUNDS, _CALLS = 3, 5


@dataclasses.dataclass(frozen=True)
class _Trial(Target):
    """Runs one problem with a given plan. An operation's other kernels keep theirs."""

    problem: str = ""
    plan: Any = None

    def choose(self, problem: Hashable, candidates: Callable[..., Sequence[Any]]) -> Any:
        is_tried = str(problem) == self.problem
        return (None, self.plan) if is_tried else super().choose(problem, candidates)


def autotune(
    fn: Callable[..., Any], /, *args: Any, candidates: int = 16, **kwargs: Any
) -> dict[str, Any]:
    """Times plans for each jtile call in `fn(*args, **kwargs)`, and saves the fastest for reuse.

    `fn` is only traced, so arguments may be `jax.ShapeDtypeStruct`s; plans run on random data, and
    one whose result is wrong is rejected with a warning. Calls that name a plan, or that XLA
    serves, are left alone. A kernel of your own is tuned if it lists several levels.
    JAX's caches are cleared, so that jitted functions pick the plans up.

    The file is `$JTILE_TUNING_FILE`, or else `~/.cache/jtile/tuning.json`.

    Args:
        fn: A function that `jax.jit` can trace.
        args: Its arguments.
        candidates: How many plans to try for each call, the most promising first.
        kwargs: Its keyword arguments.

    Returns:
        The winning plan for each problem, by a description that is for people to read.
    """
    if not isinstance(candidates, int) or candidates < 1:
        raise ValueError(f"autotune: candidates is {candidates!r}; give a positive integer.")
    try:
        _tuning_file.read(_tuning_file.path())
    except ValueError as error:
        raise ValueError(f"autotune: {error}.") from None
    work = {}
    for call in dict.fromkeys(_explain.calls(fn, *args, **kwargs)):
        (dispatch, arrays), (backend, _) = call, _explain.backend_of(call)
        if backend != "xla":
            dispatch.choose([_dispatch.platform()], [*arrays])  # Its kernels must run here.
            for problem, plans in _dispatch.rehearse(dispatch, backend, arrays).choices.items():
                work[str(problem)] = (
                    Target(backend, dispatch.device),
                    dispatch.operation,
                    arrays,
                    varied(plans, candidates),
                )
    if not work:
        warnings.warn(
            "autotune: no call in the function has a plan to choose; jtile.explain says why.",
            stacklevel=2,
        )
    winners = {}
    with tqdm.tqdm(
        desc="autotune", total=sum(len(plans) for *_, plans in work.values()), unit="plan"
    ) as bar:
        for problem, (target, operation, arrays, plans) in work.items():
            times = _race(target, operation, arrays, problem, plans, bar.update)
            winners[problem] = min(times, key=times.__getitem__)
            _tuning_file.save(target.key, {problem: (winners[problem], times[winners[problem]])})
    jax.clear_caches()
    return winners


def varied(plans: Sequence[Any], count: int) -> list[Any]:
    """The first plans, with half the places kept for kinds the cost model may have misjudged."""
    by_kind = {}
    for plan in plans:
        by_kind.setdefault(plan._kind, plan)
    best = plans[: (count + 1) // 2]
    return list(dict.fromkeys([*best, *by_kind.values(), *plans[:count]]))[:count]


def _race(
    target: Target,
    operation: Operation,
    shapes: Iterable[Any],
    problem: str,
    plans: Sequence[Any],
    done: Callable[[], Any],
) -> dict[Any, float]:
    """The microseconds of each plan that gives the right result."""
    arrays = operation.typical([_operand(number, x) for number, x in enumerate(shapes)])
    expected, compiled = jax.jit(functools.partial(operation.expected, target))(*arrays), {}
    for plan in plans:
        trial = _Trial(target.backend, target.device, problem=problem, plan=plan)
        run = functools.partial(operation.run, trial)
        try:
            candidate = jax.jit(run).lower(*arrays).compile()
        except (
            NotImplementedError,
            ValueError,
        ) as error:  # An author may list levels that do not fit.
            warnings.warn(f"autotune: {plan} is left out, for {error}", stacklevel=3)
            done()
            continue
        if all(map(_agrees, candidate(*arrays), expected)):
            compiled[plan] = candidate
        else:
            warnings.warn(
                f"autotune: {operation.name} is wrong under {plan}, which is rejected.",
                stacklevel=3,
            )
        done()
    if not compiled:
        raise ArithmeticError(
            f"autotune: no plan gives {operation.name} its right result; nothing is saved for it."
        )
    times: dict[Any, list[float]] = {plan: [] for plan in compiled}
    for _ in range(_ROUNDS):  # Taking turns, so that all meet the same clocks.
        for plan, candidate in compiled.items():
            times[plan] += _time(target, candidate, arrays)
    return {plan: statistics.median(each) for plan, each in times.items()}


def _operand(seed: int, like: Any) -> Any:
    if not _operands.is_quantized(like):
        return _sample(seed, like.shape, like.dtype)
    made = conversions.encode(
        _sample(seed, like.shape, like.dtype), like._scheme, like._scheme.has_zeros
    )
    return jax.tree.map(lambda x, wanted: x.astype(wanted.dtype), made, like)


@functools.partial(jax.jit, static_argnums=(1, 2))
def _sample(seed: int, shape: tuple[int, ...], dtype: np.dtype) -> jax.Array:
    """Small whole numbers and halves: their sums are exact in any order, and in tf32."""
    is_float = jnp.issubdtype(dtype, jnp.floating)
    values = jax.random.randint(jax.random.key(seed), shape, -3 if is_float else 0, 4)
    return (values / 2 if is_float else values).astype(dtype)


@jax.jit
def _agrees(actual: Any, expected: Any) -> jax.Array:
    # Sums may round to neighbouring codes, and scales round before or after a product.
    rtol = 2**-1 if _operands.is_quantized(actual) else 2**-6
    actual, expected = (_operands.dense(x).astype(jnp.float32) for x in (actual, expected))
    typical = jnp.sqrt(jnp.where(jnp.isfinite(expected**2), expected**2, 0).mean())
    return jnp.allclose(actual, expected, rtol, 2**-5 + 2 * rtol * typical, equal_nan=True)


def _time(target: Target, compiled: Any, arrays: Sequence[jax.Array]) -> list[float]:
    if target.backend == "hopper":
        return hopper.microseconds(compiled, arrays, _CALLS)
    seconds = timeit.repeat(
        lambda: jax.block_until_ready(compiled(*arrays)), number=1, repeat=_CALLS
    )
    return [1e6 * each for each in seconds]
