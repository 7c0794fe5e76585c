"""The gated delta rule and linear attention, against the recurrence in float64."""

import contextlib
import functools
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import absltest, parameterized
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import jtile
from jtile._linear_attention import plans
from tests import harness
from tests.harness import KERNEL, f64, normal, running_on
from tests.jtile.sharding_test import KINDS, collectives, mesh_of

SPILLS = 160  # Bytes, in the kernel for the gradients of 128 key features.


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


@contextlib.contextmanager
def cut_into(runs):
    with mock.patch.object(plans, "runs", lambda *_: runs):
        if runs > 1:
            jax.clear_caches()
        yield
    if runs > 1:
        jax.clear_caches()


class Base(parameterized.TestCase):
    def check(self, backend, given, how=with_gradients, runs=1, **options):
        """No result's largest error is over twice that of chunked JAX, or over one rounding."""
        with jax.enable_x64():
            exact = how(functools.partial(by_tokens, **options), jax.tree.map(f64, given))
        plain = jax.jit(functools.partial(how, functools.partial(call, backend="xla", **options)))
        plain = plain(given)
        with running_on(backend, may_spill=SPILLS), cut_into(runs):
            ours = how(functools.partial(call, **options), given)
        unit = float(jnp.finfo(given["v"].dtype).eps)
        for name, wanted in exact.items():
            error, theirs = (np.abs(f64(x[name]) - f64(wanted)).max() for x in (ours, plain))
            largest = np.abs(f64(wanted)).max()
            self.assertEqual(ours[name].dtype, plain[name].dtype)
            self.assertLessEqual(theirs, 16 * unit * largest, name)
            self.assertLessEqual(error, 2 * max(theirs, unit / 2 * largest), name)
        return ours


class ChunksTest(Base):
    @harness.cases(
        {"t": 70, "hv": 2},
        {"delta": False},
        {"h": 2, "hv": 4, "t": 70, "dk": 128, "dv": 128, "normalize_qk": True},
        {"delta": False, "b": 2, "hv": 3, "t": 64, "start": False, "normalize_qk": True},
        {"delta": False, "t": 65, "dk": 24, "dv": 20, "dtype": jnp.float16, "scale": -0.5},
        {"t": 129, "dk": 100, "dv": 256, "dtype": jnp.float16, "start": False},
        {"t": 3, "dk": 3, "dv": 5},
    )
    def test_results_and_gradients_are_those_of_the_recurrence(self, backend, **case):
        options = {name: case.pop(name) for name in ("normalize_qk", "scale") if name in case}
        self.check(backend, operands(**case), **options)

    @harness.cases(
        {"t": 128, "how": forward}, {"t": 256}, {"t": 300, "delta": False, "start": False}
    )
    def test_runs_of_a_long_sequence_lose_no_state(self, backend, how=with_gradients, **case):
        given = operands(**case)
        self.check(backend, given | {"g": given["g"] / 50}, how, runs=2 + (case["t"] == 300))

    @parameterized.parameters(True, False)
    def test_documents_are_apart_wherever_they_begin(self, delta):
        given, starts = operands(t=200, delta=delta), [1, 30, 31, 64, 127, 150]
        ids = np.searchsorted(starts, np.arange(200), side="right")[None] % 2
        self.check(KERNEL, given, runs=2, segment_ids=ids)
        with running_on(KERNEL):
            own = jax.grad(lambda x: call(x, segment_ids=ids)[0][:, 31:64].sum().astype("f4"))(
                given
            )
        for name, x in own.items():
            rest = x if name == "initial_state" else np.delete(f64(x), np.s_[31:64], axis=1)
            self.assertFalse(rest.any(), name)

    def test_one_key_may_repeat_with_full_strength_and_no_decay(self):
        given = operands(t=128)
        given |= {"k": given["k"][:, [0] * 128], "g": 0 * given["g"], "beta": 0 * given["g"] + 1}
        self.check(KERNEL, given, forward)

    @parameterized.parameters(True, False)
    def test_a_decay_may_be_very_strong_or_total(self, delta):
        given = operands(t=100, delta=delta)
        given["g"][:, 20:90], given["g"][:, 10], given["g"][:, 95] = -50, -np.inf, -1e30
        self.check(KERNEL, given)

    @parameterized.parameters(jnp.bfloat16, jnp.float16)
    def test_a_beta_of_zero_or_above_one_has_its_gradient(self, dtype):
        given = operands(t=70, dtype=dtype)
        given["beta"] *= np.arange(70)[:, None] % 3
        self.check(KERNEL, given)

    def test_float16_is_normalised_whatever_the_vectors_lengths(self):
        given = operands(t=64, dk=16, dv=16, dtype=jnp.float16)
        for name in "qk":
            given[name][:, :50] *= 100
            given[name][:, 50:] = 0
        self.check(KERNEL, given, normalize_qk=True)
        given["v"][:, 50:] = 140
        self.check(KERNEL, given, forward, normalize_qk=True)

    def test_few_long_sequences_are_cut_to_fill_the_chip(self):
        target = harness._targets.Target("hopper", harness.Device())
        few, many = (plans.Sizes(b, 32768, 4, 4, 128, 128) for b in (1, 16))
        self.assertGreaterEqual(plans.runs(target, few, True), 16)
        self.assertEqual(plans.runs(target, many, True), 1)

    @harness.needs_hopper
    def test_an_operand_may_have_over_two_billion_elements(self):
        given = operands(t=128, h=4, dk=128, dv=128, start=False)

        @functools.partial(jax.jit, static_argnums=1)
        def last(given, batch):
            many = jax.tree.map(lambda x: jnp.tile(x, (batch, *[1] * (x.ndim - 1))), given)
            return call(many, return_state=False)[-1]

        harness.assert_equal(last(given, 2**15 + 1), last(given, 1))


class TokensTest(Base):
    @harness.cases(
        {"t": 1, "dk": 128, "dv": 64},
        {"t": 5, "delta": False, "b": 2, "hv": 2},
        {"t": 8, "h": 2, "hv": 4, "dk": 20, "dv": 7, "start": False, "dtype": jnp.float16},
    )
    def test_a_few_tokens_are_taken_one_at_a_time(self, backend, **case):
        self.check(backend, operands(**case), forward, normalize_qk=True)

    @harness.cases({"t": 4}, {"t": 70, "delta": False, "hv": 2, "start": False})
    def test_forward_mode_is_a_kernel_too(self, backend, **case):
        self.check(backend, operands(**case), with_tangents, normalize_qk=True)

    @parameterized.parameters(True, False)
    def test_a_prompt_and_then_single_tokens_are_one_long_call(self, delta):
        given, outs = operands(t=73, delta=delta), []
        with running_on(KERNEL):
            whole, end = call(given)
            state = jnp.array(given.pop("initial_state"))
            step = jax.jit(lambda state, xs: call(xs, initial_state=state), donate_argnums=0)
            for tokens in np.split(np.arange(73), [70, 71, 72]):
                out, state = step(old := state, {name: x[:, tokens] for name, x in given.items()})
                self.assertTrue(old.is_deleted())
                outs.append(f64(out))
        np.testing.assert_allclose(np.concatenate(outs, axis=1), f64(whole), atol=0.02)
        np.testing.assert_allclose(state, end, atol=0.02)


def loss(given, **options):
    return sum(jnp.sin(x.astype("f4")).sum() for x in call(given, **options))


def assert_near(actual, expected, share=0.03):
    for x, y in zip(*map(jax.tree.leaves, (actual, expected)), strict=True):
        np.testing.assert_allclose(f64(x), f64(y), atol=share * np.abs(f64(y)).max())


class CitizenTest(parameterized.TestCase):
    def test_batches_remat_and_second_derivatives_compose(self):
        given = operands(t=20, dk=16, dv=8)

        def transformed(backend):
            gradient = jax.grad(jax.checkpoint(functools.partial(loss, backend=backend)))
            mapped = jax.vmap(lambda v: gradient(given | {"v": v}), in_axes=1)
            return mapped(np.stack([given["v"], -given["v"]], 1)), jax.jvp(
                gradient, [given], [given]
            )

        assert_near(*(jax.jit(transformed, static_argnums=0)(each) for each in (KERNEL, "xla")))

    def test_each_gradient_can_be_asked_for_alone(self):
        given = operands(t=20, dk=16, dv=8, delta=False)
        every = jax.jit(jax.grad(functools.partial(loss, backend="xla")))(given)
        for name in ("v", "g", "initial_state"):
            own = jax.grad(lambda x, name=name: loss(given | {name: x}, backend=KERNEL))
            assert_near(jax.jit(own)(given[name]), every[name])

    def test_the_definition_keeps_float64_and_takes_a_traced_scale(self):
        with jax.enable_x64():
            given = jax.tree.map(f64, operands(hv=2))
            ours = jax.jit(lambda x, scale: call(x, scale=scale, normalize_qk=True))(given, 0.3)
            assert_near(ours, by_tokens(given, scale=0.3, normalize_qk=True), 1e-12)

    def test_it_exports_with_a_symbolic_batch_and_length(self):
        given, (b, t) = operands(t=70, start=False), jax.export.symbolic_shape("b, t")
        like = {n: jax.ShapeDtypeStruct((b, t, *x.shape[2:]), x.dtype) for n, x in given.items()}
        with harness.one_device():
            assert_near(jax.export.export(jax.jit(call))(like).call(given), call(given))

    def test_no_tokens_leave_the_state_as_it_was(self):
        given = operands(t=0)
        out, end = call(given, backend=KERNEL)
        self.assertEqual(out.shape, given["v"].shape)
        harness.assert_equal(end, given["initial_state"])

    @absltest.skipIf(harness.ON_HOPPER, "needs several host devices")
    @harness.combinations(kind=list(KINDS), h=[2, 1])
    def test_batch_and_heads_are_sharded_with_no_collective_but_a_shared_keys(self, kind, h):
        given, mesh = operands(b=2, t=20, h=h, hv=4, dk=16, dv=8), mesh_of(KINDS[kind])
        specs = {name: P("d", None, "t" if x.shape[2] > 1 else None) for name, x in given.items()}
        specs["initial_state"] = P("d", "t")
        placed = {n: jax.device_put(x, NamedSharding(mesh, specs[n])) for n, x in given.items()}

        def both(given):
            results, pullback = jax.vjp(functools.partial(call, backend=KERNEL), given)
            return results, pullback(results)

        with jax.set_mesh(mesh):
            compiled = jax.jit(both).lower(placed).compile()
        assert_near(compiled(placed), jax.jit(both)(given))
        self.assertEqual(list(collectives(compiled)), ["all-reduce"] * (h == 1))

    @parameterized.parameters(
        ({"k": normal((1, 9, 1, 8))}, r"q, k and v have shapes .*\(1, 9, 1, 8\)"),
        ({"v": normal((1, 9, 3, 8))}, "the 3 value heads must be a multiple of the 2 key heads"),
        ({"v": normal((1, 9, 2, 8))}, "are bfloat16, bfloat16 and float32; cast them"),
        ({"g": normal((1, 9))}, r"g has shape \(1, 9\); .* which is \(1, 9, 2\)"),
        ({"initial_state": normal((1, 2, 8, 4))}, r"initial_state has .* is \(1, 2, 4, 8\)"),
        ({"segment_ids": normal((1, 9))}, "segment_ids is float32; give integers"),
    )
    def test_a_wrong_argument_is_named(self, changes, message):
        with self.assertRaisesRegex(ValueError, f"gated_delta_rule: .*{message}"):
            call(operands(t=9, h=2, dk=4, dv=8) | changes)

    @parameterized.parameters(
        ({"dtype": np.float32}, "not float32"), ({"dk": 192}, "more than 128")
    )
    def test_what_no_kernel_serves_is_explained_or_refused(self, case, reason):
        self.assertIn(reason, harness.explained(call, operands(**case)))
        with self.assertRaisesRegex(NotImplementedError, reason):
            call(operands(**case), backend=KERNEL)


if __name__ == "__main__":
    absltest.main()
