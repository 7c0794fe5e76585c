"""The gated delta rule and linear attention, against the recurrence in float64."""

import functools
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import absltest

import jtile
from jtile._linear_attention import plans
from tests import harness
from tests.harness import f64, normal, running_on

SPILLS = 0


def operands(b=1, t=150, h=1, hv=None, dk=32, dv=48, dtype=jnp.bfloat16, delta=True, start=True):
    hv = hv or h
    k = normal((b, t, h, dk), seed=1)
    given = {
        "q": normal((b, t, h, dk), dtype),
        "k": (k / np.linalg.norm(k, axis=-1, keepdims=True)).astype(dtype),
        "v": normal((b, t, hv, dv), dtype, seed=2),
        "g": -0.03 * np.exp(normal((b, t, hv), seed=3)),
    }
    if delta:
        given["beta"] = 1 / (1 + np.exp(normal((b, t, hv), seed=4)))
    if start:
        given["initial_state"] = normal((b, hv, dk, dv), seed=5)
    return given


def call(given, **options):
    function = jtile.gated_delta_rule if "beta" in given else jtile.linear_attention
    return function(**given, **{"return_state": True} | options)


def by_tokens(given, segment_ids=None, normalize_qk=False, scale=None):
    q, k, v, g = map(given.get, "qkvg")
    (b, t, hv, dv), dk = v.shape, q.shape[3]
    if normalize_qk:
        q, k = (x / jnp.sqrt((x * x).sum(-1, keepdims=True) + 1e-6) for x in (q, k))
    q, k = (jnp.repeat(x, hv // x.shape[2], axis=2) for x in (q, k))
    ids = np.zeros((b, t)) if segment_ids is None else segment_ids
    decay = jnp.exp(g) * (np.diff(ids, axis=1, prepend=ids[:, :1]) == 0)[..., None]

    def step(state, token):
        q, k, v, decay, beta = token
        state *= decay[..., None, None]
        if beta is not None:
            v = beta[..., None] * (v - jnp.einsum("bhde,bhd->bhe", state, k))
        state += k[..., None] * v[..., None, :]
        return state, jnp.einsum("bhde,bhd->bhe", state, q)

    tokens = jax.tree.map(lambda x: x.swapaxes(0, 1), (q, k, v, decay, given.get("beta")))
    end, out = jax.lax.scan(step, given.get("initial_state", jnp.zeros((b, hv, dk, dv))), tokens)
    return out.swapaxes(0, 1) * (dk**-0.5 if scale is None else scale), end


def with_gradients(function, given):
    (out, end), pullback = jax.vjp(function, given)
    dout, dend = (normal(x.shape, jnp.bfloat16, seed=6).astype(x.dtype) for x in (out, end))
    return {"out": out, "end": end} | pullback((dout, dend))[0]


def forward(function, given):
    return dict(zip(("out", "end"), function(given), strict=True))


def with_tangents(function, given):
    moves = {n: normal(x.shape, jnp.bfloat16, seed=7).astype(x.dtype) for n, x in given.items()}
    return dict(zip(("out", "end"), jax.jvp(function, [given], [moves])[1], strict=True))


class Base(harness.parameterized.TestCase):
    def check(self, backend, given, how=with_gradients, **options):
        """No result's largest error is over twice that of chunked JAX in the same dtype."""
        with jax.enable_x64():
            exact = how(functools.partial(by_tokens, **options), jax.tree.map(f64, given))
        plain = jax.jit(functools.partial(how, functools.partial(call, backend="xla", **options)))
        plain = plain(given)
        with running_on(backend, may_spill=SPILLS):
            ours = how(functools.partial(call, **options), given)
        unit = float(jnp.finfo(given["v"].dtype).eps)
        for name, wanted in exact.items():
            error, theirs = (np.abs(f64(x[name]) - f64(wanted)).max() for x in (ours, plain))
            largest = np.abs(f64(wanted)).max()
            print(name, error / largest / unit, theirs / largest / unit)
            self.assertEqual(ours[name].dtype, plain[name].dtype)
            self.assertLessEqual(theirs, 16 * unit * largest, name)
            self.assertLessEqual(error, 2 * max(theirs, unit / 2 * largest), name)
        return ours


class ChunksTest(Base):
    @harness.cases(
        {},
        {"delta": False},
        {"h": 2, "hv": 4, "t": 70, "dk": 128, "dv": 128, "normalize_qk": True},
        {"delta": False, "b": 2, "hv": 3, "t": 64, "start": False, "normalize_qk": True},
    )
    def test_results_and_gradients_are_those_of_the_recurrence(self, backend, **case):
        options = {name: case.pop(name) for name in ("normalize_qk", "scale") if name in case}
        self.check(backend, operands(**case), **options)

    @harness.cases({"t": 1}, {"t": 5, "delta": False, "hv": 2})
    def test_a_few_tokens_are_taken_one_at_a_time(self, backend, **case):
        self.check(backend, operands(**case), forward, normalize_qk=True)

    @harness.cases({"t": 20}, {"t": 5, "delta": False, "hv": 2})
    def test_forward_mode(self, backend, **case):
        self.check(backend, operands(**case), with_tangents, normalize_qk=True)

    @harness.cases({"t": 256}, {"t": 300, "delta": False, "start": False})
    def test_runs(self, backend, **case):
        with mock.patch.object(plans, "runs", lambda *_: 2):
            self.check(backend, operands(**case))


if __name__ == "__main__":
    absltest.main()
