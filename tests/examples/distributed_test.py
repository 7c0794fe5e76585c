"""The Llama example's training step past one device."""

import dataclasses
import json
import os
import re
import socket
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import absltest, parameterized
from flax import nnx
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

from examples.llama import training
from examples.llama.model import Config, Llama
from tests import harness
from tests.examples import two_processes


class DistributedTest(parameterized.TestCase):
    @absltest.skipIf(harness.ON_HOPPER, "runs on CPUs")
    def test_two_processes_train_as_one_device_does(self):
        with socket.create_server(("localhost", 0)) as free:
            port = str(free.getsockname()[1])
        command = [sys.executable, "-m", two_processes.__name__, port]
        options = dict(env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}, text=True)
        both = [subprocess.Popen([*command, n], stdout=subprocess.PIPE, **options) for n in "01"]
        for process in both:
            self.addCleanup(process.kill)
        expected = list(two_processes.losses())
        self.assertLess(expected[-1], expected[0])
        for process in both:
            printed, _ = process.communicate(timeout=240)
            self.assertEqual(process.returncode, 0)
            np.testing.assert_allclose(json.loads(printed.splitlines()[-1]), expected, rtol=0.01)

    @parameterized.parameters(False, "block")
    def test_the_step_lowers_for_eight_h100s_with_a_ring_of_four(self, fp8):
        config = Config(128256, 1, 2048, 8192, 32, 8, tuple(0.5 ** np.arange(32)), is_tied=True)
        config = dataclasses.replace(config, fp8=fp8)
        model = nnx.eval_shape(lambda: Llama(config, jnp.float32, nnx.Rngs(0)))
        state = jax.eval_shape(training.start, model)
        device = jax.sharding.AbstractDevice("NVIDIA H100 80GB HBM3", 132, "gpu")
        types = (AxisType.Explicit,) * 2
        mesh = jax.sharding.AbstractMesh((2, 4), ("d", "t"), types, abstract_device=device)

        def placed(x, *spec):
            return jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=NamedSharding(mesh, P(*spec)))

        tokens = placed(jax.ShapeDtypeStruct((2, 16384), jnp.int32), "d", "t")
        with jax.sharding.use_abstract_mesh(mesh):
            traced = jax.jit(training.step).trace(jax.tree.map(placed, state), tokens, tokens, 0.1)
            text = traced.lower(lowering_platforms=("cuda",)).as_text()
        self.assertIn("@mosaic_gpu", text)
        self.assertNotIn("dot_general", text)
        kinds = set(re.findall(r"stablehlo\.(all_\w+|collective_\w+|reduce_scatter)", text))
        self.assertEqual(kinds, {"all_reduce", "all_to_all", "collective_permute"})


if __name__ == "__main__":
    absltest.main()
