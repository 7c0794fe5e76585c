"""Attention with its sequence split over devices, against the same call on one."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import absltest, parameterized
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import jtile
from tests import harness
from tests.harness import normal
from tests.jtile.attention_test import inputs, segments, sparse
from tests.jtile.sharding_test import KINDS, collectives, mesh_of

T, RING = 48, P(None, ("d", "t"))
SLOPES = normal((2,)) / 8
LENGTHS = dict(query_seq_lengths=np.int32([48, 13]), key_value_seq_lengths=np.int32([30, 7]))
OPTIONS = {
    "nothing": {},
    "causal": dict(is_causal=True),
    "causal, with all that goes in stripes": dict(
        is_causal=True,
        segment_ids=segments(2, T),
        sinks=normal((2,)),
        bias=normal((2, 1, 1, T)),
        dropout_rate=0.25,
        dropout_rng=np.uint32([1, 2]),
        slopes=SLOPES,
        **LENGTHS,
    ),
    "a window both ways": dict(local_window_size=(17, 5), logits_soft_cap=2.0, **LENGTHS),
    "a causal window": dict(local_window_size=(13, 0), scale=np.float32(0.3)),
    "arrays over all cells": dict(is_causal=True, bias=normal((2, T, T)), mask=sparse(T, T)),
    "functions": dict(mask_mod=lambda b, h, i, j: (i + h) // 7 >= j // 5, slopes=SLOPES),
    "huge logits": dict(is_causal=True, scale=3e3),
}


def step(options, backend, q, k, v, dout):
    """Both results, their gradients, and their tangents."""
    options = dict(options)
    moving = {name: options.pop(name) for name in ("bias", "sinks", "slopes") if name in options}

    def attend(q, k, v, own):
        own = dict(own)
        if (slopes := own.pop("slopes", None)) is not None:
            own["score_mod"] = lambda x, b, h, i, j: x + slopes[h] * (j - i)
        out, lse = jtile.dot_product_attention(
            q, k, v, **own, **options, return_lse=True, backend=backend
        )
        return out, jnp.where(lse > -jnp.inf, lse, 0)

    primals = q, k, v, jax.tree.map(jnp.asarray, moving)
    results, pull_back = jax.vjp(attend, *primals)
    moves = jax.tree.map(jnp.sin, primals)
    return results, pull_back((dout, jnp.float32(dout[..., 0]))), jax.jvp(attend, primals, moves)[1]


@absltest.skipIf(harness.ON_HOPPER, "needs four devices")
class RingTest(parameterized.TestCase):
    def compared(self, options, kind="explicit", backend="xla", specs=(RING, RING), **shape):
        arrays = inputs(**dict(b=2, t=T, kv_heads=1, d=8, dtype=np.float32) | shape)
        mesh, (own, keys) = mesh_of(KINDS[kind]), specs
        run = functools.partial(step, options, backend)
        placed = jax.device_put(arrays, [NamedSharding(mesh, x) for x in (own, keys, keys, own)])
        with jax.set_mesh(mesh):
            compiled = jax.jit(run).lower(*placed).compile()
        expected = jax.tree.leaves(jax.jit(functools.partial(step, options, "xla"))(*arrays))
        for actual, x in zip(jax.tree.leaves(compiled(*placed)), expected, strict=True):
            bound = (2e-2 if options.get("scale", 0) > 99 else 1e-4) * max(1, np.abs(x).max())
            np.testing.assert_allclose(actual, x, atol=bound, equal_nan=False)
        return compiled

    @parameterized.product(name=list(OPTIONS), backend=["xla", "interpret"])
    def test_the_ring_gives_one_devices_results(self, name, backend):
        self.compared(OPTIONS[name], backend=backend)

    @parameterized.product(kind=list(KINDS), is_causal=[False, True])
    def test_keys_are_passed_on_and_never_gathered(self, kind, is_causal):
        compiled = self.compared({"is_causal": is_causal}, kind, "interpret")
        expected = ["collective-permute"] + ["all-to-all"] * is_causal
        self.assertCountEqual(collectives(compiled), expected)
        self.assertNotRegex(compiled.as_text(), rf"f32\[2,{T},1,8\]")

    def test_a_causal_window_takes_keys_only_from_the_devices_that_it_reaches(self):
        compiled = self.compared({"local_window_size": (12, 0)})
        self.assertNotIn(" while(", compiled.as_text())
        hops = set(re.findall(r"source_target_pairs=\{\{0,(\d)\}", compiled.as_text()))
        self.assertEqual(hops, {"1", "3"})  # Keys go one device on, and their gradients one back.

    @parameterized.parameters(
        (P("d", "t"), P("d", "t"), {}, {"collective-permute", "all-to-all"}),
        (P(None, "d", "t"), P(None, "d"), {}, {"collective-permute", "all-to-all", "all-reduce"}),
        (RING, RING, {"t": 12, "s": 20}, {"collective-permute"}),
        (RING, P(), {}, {"all-reduce"}),
        (P(), RING, {}, {"all-gather"}),
    )
    def test_other_layouts(self, queries, keys, shape, kinds):
        compiled = self.compared({"is_causal": True}, specs=(queries, keys), **shape)
        self.assertEqual(set(collectives(compiled)), kinds)

    def test_a_block_masks_tiles_are_kept_where_shards_are_whole_tiles(self):
        options = {"mask_mod": lambda b, h, i, j: (j <= i) & ((j < 100) | (i - j < 150))}
        self.compared(options, backend="interpret", b=1, t=512, heads=1)

    @parameterized.parameters("causal, with all that goes in stripes", "functions")
    def test_it_lowers_for_eight_h100s(self, name):
        device = jax.sharding.AbstractDevice("NVIDIA H100 80GB HBM3", 132, "gpu")
        mesh = jax.sharding.AbstractMesh(
            (2, 4), ("d", "t"), KINDS["explicit"], abstract_device=device
        )
        x = jax.ShapeDtypeStruct(
            (2, T, 2, 64), jnp.bfloat16, sharding=NamedSharding(mesh, P("d", "t"))
        )
        with jax.sharding.use_abstract_mesh(mesh):
            traced = jax.jit(functools.partial(step, OPTIONS[name], None)).trace(x, x, x, x)
            text = traced.lower(lowering_platforms=("cuda",)).as_text()
        self.assertIn("@mosaic_gpu", text)
        self.assertNotIn("dot_general", text)

    def test_it_has_second_derivatives(self):
        def loss(q):
            return jnp.square(jtile.dot_product_attention(q, q, q, is_causal=True)).sum()

        second = jax.jit(jax.grad(lambda q: jnp.sin(jax.grad(loss)(q)).sum()))
        expected = second(q := normal((2, T, 2, 8)) / 2)
        with jax.set_mesh(mesh_of(KINDS["explicit"])):
            np.testing.assert_allclose(second(jax.device_put(q, RING)), expected, atol=1e-4)

    def test_vmap_adds_a_batch(self):
        q, k, v, _ = (x[:, None] for x in inputs(b=2, t=T, d=8, dtype=np.float32))
        attend = jax.jit(jax.vmap(functools.partial(jtile.dot_product_attention, is_causal=True)))
        expected = attend(q, k, v)
        with jax.set_mesh(mesh_of(KINDS["explicit"])):
            actual = attend(*jax.device_put((q, k, v), P(None, *RING)))
        np.testing.assert_allclose(actual, expected, atol=1e-5)


if __name__ == "__main__":
    absltest.main()
