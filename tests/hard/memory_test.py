"""Arrays past 2**31 elements, and compute-sanitizer's memcheck."""

import os
import subprocess
import sys
import tempfile

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import absltest, parameterized

import jtile
from tests.hard import draws
from tests.hard.random_test import needs_hard_run
from tests.harness import f64

ROWS, COLUMNS = 2**21 + 1024, 1024


def window(x):
    return x.reshape(-1, 8, COLUMNS)


# Each acts on runs of 8 rows apart, so its last results are those of the last rows alone.
ON_ROWS = {
    "matmul": lambda x, w: jtile.matmul(x, w),
    "int4": lambda x, w: jtile.matmul(x, jtile.quantize(w, "int4", block=128)),
    "ragged": lambda x, w: jtile.ragged_dot(x, jnp.stack([-w, w]), jnp.array([len(x) - 8, 8])),
    "attention": lambda x, _: jtile.dot_product_attention(*[x.reshape(-1, 8, 8, 128)] * 3),
    "moe": lambda x, w: jtile.moe(
        x,
        jnp.int32(x[:, :1] > 0),
        x[:, :1],
        *[jnp.stack([w, -w])[..., :64]] * 2,
        w.reshape(2, -1, COLUMNS)[:, :64],
    ),
    "quantize": lambda x, _: jtile.dequantize(jtile.quantize(x, "int8", block=128, axis=-1)),
    "loss": lambda x, w: jtile.linear_cross_entropy(x, w, jnp.int32(x[:, 0] > 0)),
    "rope": lambda x, _: jtile.rope(x.reshape(-1, 8, 8, 128), jnp.arange(8)),
    "sample": lambda x, _: jtile.sample(jax.random.key(0), x, temperature=0),
    "linear_attention": lambda x, _: jtile.linear_attention(
        *[x.reshape(-1, 8, 8, 128)] * 3, -abs(window(x)[..., :8])
    ),
    "layer_norm": lambda x, w: jtile.layer_norm(x, w[0]),
    "argmax": lambda x, _: jtile.argmax(x, 1),
    "top_k": lambda x, _: jtile.top_k(x, 2)[1],
    "recurrence": lambda x, _: jtile.linear_recurrence(window(x), window(x), 1),
    "convolution": lambda x, w: jtile.conv_general_dilated(
        window(x), jnp.stack([w, w]), (1,), "SAME", dimension_numbers=("NWC", "WIO", "NWC")
    ),
    "max_pool": lambda x, _: jtile.max_pool(window(x), (2,), padding="SAME"),
}

SANITIZED = """
import sys, jax
from tests.hard import draws, random_test
each = [draws.draw(sys.argv[1], seed) for seed in range(6)]
for seed, (call, placed) in enumerate(list(map(random_test.compiled, each))):
    print("running seed", seed)
    jax.block_until_ready(call(placed(each[seed].arrays)))
"""


@needs_hard_run
class MemoryTest(parameterized.TestCase):
    def test_the_last_rows_of_a_huge_array_are_right(self):
        tail, w = (
            jax.random.normal(jax.random.key(n), (n, COLUMNS), jnp.bfloat16) / 4
            for n in (8, COLUMNS)
        )
        x = jax.jit(lambda: jnp.pad(tail, ((ROWS - 8, 0), (0, 0))))()
        for name, function in ON_ROWS.items():
            with self.subTest(name):
                with jtile.use_backend("xla"):
                    expected = f64(function(tail, w))
                with jtile.use_backend("hopper"):
                    actual = jax.jit(lambda *xs, f=function, e=expected: f(*xs)[-len(e) :])(x, w)
                np.testing.assert_allclose(f64(actual), expected, atol=0.03, rtol=0.02)

    @parameterized.parameters(list(draws.FAMILIES))
    def test_memcheck_finds_nothing(self, family):
        # The sanitizer follows child processes unless told not to, and compilers start many.
        options = "--error-exitcode=9 --report-api-errors=no --target-processes=application-only"
        command = ["timeout", "100", "compute-sanitizer", *options.split()]
        command += [sys.executable, "-uXfaulthandler", "-c", SANITIZED, family]
        # Every array is then an allocation of its own, with edges that the sanitizer knows.
        environment = os.environ | {"XLA_PYTHON_CLIENT_ALLOCATOR": "platform"}
        with tempfile.TemporaryFile("w+") as log:  # A pipe would wait for a dead sanitizer's child.
            code = subprocess.call(command, env=environment, stdout=log, stderr=log)
            log.seek(0)
            printed = log.read()
        self.assertEqual(code, 0, printed[:3000])
        self.assertIn("ERROR SUMMARY: 0 errors", printed)


if __name__ == "__main__":
    absltest.main()
