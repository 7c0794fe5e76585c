"""One suite over every backend.

A test takes a `backend` from `BACKENDS` and calls jtile inside `with running_on(backend)`. On a
Hopper GPU that is the real kernel. Elsewhere it is the grid target, interpreted, and the Hopper
target under Mosaic's interpreter, which detects races; each such kernel is also compiled to sm_90a.
"""

import contextlib
import ctypes
import functools
import importlib.util
import io
import os
import tempfile
import unittest
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import parameterized
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.experimental.pallas import tpu as pltpu

import jtile
from jtile import _backends, _dispatch, _targets
from pallas_kernels.space.device import Device
from pallas_kernels.targets.hopper import offline
from tests import hazards, races

ON_HOPPER = jax.default_backend() == "gpu" and isinstance(
    _backends.gpu(jax.sharding.get_abstract_mesh()), Device
)
HAS_COMPILER = importlib.util.find_spec("jax_plugins") is not None and not ON_HOPPER
IS_QUICK = not ON_HOPPER and os.environ.get("JTILE_TESTS") != "all"
KERNEL = "hopper" if ON_HOPPER else "interpret"  # The backend that works under transformations.
BACKENDS = ("hopper",) if ON_HOPPER else ("interpret", "simulated")

on_every_backend = parameterized.parameters([(backend,) for backend in BACKENDS])
needs_hopper = unittest.skipUnless(ON_HOPPER, "needs a Hopper GPU")
needs_compiler = unittest.skipUnless(HAS_COMPILER, "needs jax[cuda13] and no GPU")

TARGETS = {
    # Three SMs, so that small problems give a persistent block several tiles.
    "simulated": _targets.Target(
        "hopper",
        Device(sms=3),
        plgpu.InterpretGPUParams(detect_races=True, out_of_bounds_reads="uninitialized"),
    ),
    "checked": _targets.Target(
        "tpu", Device(), pltpu.InterpretParams(out_of_bounds_reads="uninitialized")
    ),
}


def cases(*each, backends=BACKENDS):
    """Runs a test with `backend` and the keywords of each dictionary.

    A CPU is slow at this. Unless JTILE_TESTS=all, the simulator takes every fourth case, starting
    with the first, and the grid's interpreter takes the others.
    """
    is_thinned = len(each) > 1 and {"interpret", "simulated"} <= set(backends)
    is_thinned &= IS_QUICK
    return parameterized.parameters(
        {**case, "backend": backend}
        for number, case in enumerate(each)
        for backend in backends
        if not is_thinned or backend != ("simulated" if number % 4 else "interpret")
    )


def combinations(*groups, **values):
    """`parameterized.product`. A quick run takes only enough cases to have each value once."""
    if not IS_QUICK:
        return parameterized.product(*groups, **values)
    groups += tuple([{name: value} for value in each] for name, each in values.items())
    return parameterized.parameters(
        {name: value for group in groups for name, value in group[number % len(group)].items()}
        for number in range(max(map(len, groups)))
    )


@contextlib.contextmanager
def running_on(backend, may_spill=0):
    if backend not in TARGETS:
        with jtile.use_backend(backend):
            yield
        return
    target = TARGETS[backend]

    def run(dispatch, *arrays):  # The interpreters' callbacks cannot go through lowering rules.
        with jax.disable_jit(False), races.raised():
            outs = jax.jit(functools.partial(dispatch.operation.run, target))(*arrays)
            jax.block_until_ready(outs)
            if backend == "simulated" and HAS_COMPILER:
                native = _targets.Target("hopper", target.device)
                run_natively = functools.partial(dispatch.operation.run, native)
                compiled(run_natively, *arrays, may_spill=may_spill, disassemble=False)
        return outs

    with (
        jtile.use_backend(target.backend),
        jax.disable_jit(),
        one_device(),
        mock.patch.object(_dispatch.Dispatch, "__call__", run),
    ):
        yield


def one_device():
    """As on a machine with one device, where no call is wrapped for automatic partitioning."""
    return mock.patch.object(jax, "device_count", lambda: 1)


@contextlib.contextmanager
def captured_stdout():
    """Gives a list, which afterwards holds all that Python or the GPU printed."""
    printed = []
    with tempfile.TemporaryFile("w+") as file, offline.redirect_native_stdout(file.fileno()):
        with contextlib.redirect_stdout(io.StringIO()) as text:
            yield printed
            jax.effects_barrier()
        ctypes.CDLL(None).fflush(None)
        file.seek(0)
        printed.append(text.getvalue() + file.read())


def explained(fn, *args, **kwargs):
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        jtile.explain(fn, *args, **kwargs)
    return printed.getvalue()


def integers(shape, dtype=jnp.bfloat16, seed=0, bound=3):
    """Small integers, whose products are exact in every dtype."""
    low = 0 if jnp.issubdtype(dtype, jnp.unsignedinteger) else -bound
    values = np.random.default_rng([seed, *shape]).integers(low, bound + 1, shape)
    return values.astype(dtype)


def normal(shape, dtype=jnp.float32, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(dtype)


def f64(array):
    return np.asarray(array).astype(np.float64)


def membership(sizes, rows):
    """[rows, groups]: which group each row is in."""
    stops = np.minimum(np.cumsum(np.maximum(np.asarray(sizes, np.int64), 0)), rows)
    row = np.arange(rows)[:, None]
    return (row < stops) & (row >= np.append(0, stops[:-1]))


def by_rows(x, w, sizes):
    return np.einsum("mg,mk,gkn->mn", membership(sizes, len(x)), f64(x), f64(w), optimize=True)


def assert_equal(actual, expected):
    """Equality with a result that is exact but for its last rounding."""
    assert actual.shape == np.shape(expected), (actual.shape, np.shape(expected))
    np.testing.assert_array_equal(f64(actual), f64(np.asarray(expected).astype(actual.dtype)))


def assert_as_accurate(actual, a, b, precision=None):
    """As `a @ b`, the largest error is at most twice that of plain JAX.

    On a CPU, XLA's order of summation changes with shape, layout and version, and its error
    threefold with it. There, a float32 sum taken in order also counts as plain.
    """
    plain, exact = [jnp.matmul(a, b, precision=precision)], f64(a) @ f64(b)
    assert (actual.shape, actual.dtype) == (plain[0].shape, plain[0].dtype)
    if jax.default_backend() == "cpu":
        plain.append(sum(map(np.outer, np.float32(a).T, np.float32(b))))
    ours, *others = (np.abs(f64(x) - exact).max() for x in (actual, *plain))
    theirs = max(others)
    assert ours <= 2 * theirs, f"the largest error is {ours}, and plain JAX's is {theirs}"


def compiled(fn, *args, may_spill=0, disassemble=True):
    """The report on each kernel of `fn` for an H100, none of which may serialise or race wgmma.

    `may_spill` is how many bytes each thread may spill.
    """
    shapes = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in args]
    with jtile.use_backend("hopper"):
        reports = offline.compile_for_sm90(fn, *shapes, disassemble=disassemble)
    for report in reports:
        assert max(report.spill_store_bytes, report.stack_bytes) <= may_spill, report
        assert not report.wgmma_serialized, report
        assert not (early := hazards.early_uses(report.sass or "")), (report, early)
    return reports
