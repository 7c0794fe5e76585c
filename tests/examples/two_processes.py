"""Trains the Llama example in one of two processes: `python -m ... PORT NUMBER`. Prints losses."""

import json
import sys

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.sharding import PartitionSpec as P

import jtile
from examples.llama import training
from examples.llama.model import Config, Llama

CONFIG = Config(96, 2, 32, 64, 4, 2, (1.0, 0.1, 0.01, 0.001), is_tied=True)
TOKENS = np.random.default_rng(0).integers(0, 96, (2, 17), np.int32)


def losses(place=lambda x, spec: x):
    """With `place`, one mesh axis splits the batch, and the other each sequence."""
    model = jax.device_get(Llama(CONFIG, jnp.float32, nnx.Rngs(0)))
    state = jax.tree.map(lambda x: place(np.asarray(x), P()), training.start(model))
    batch = [place(x, P("d", "t")) for x in (TOKENS[:, :-1], TOKENS[:, 1:])]
    for _ in range(3):
        state, loss = jax.jit(training.step)(state, *batch, 1e-2)
        yield float(loss)


if __name__ == "__main__":
    jax.config.update("jax_num_cpu_devices", 2)
    jax.distributed.initialize(f"localhost:{sys.argv[1]}", 2, int(sys.argv[2]))
    mesh = jax.make_mesh((2, 2), ("t", "d"))  # The ring crosses from one process to the other.

    def place(x, spec):
        return jax.make_array_from_callback(x.shape, jax.NamedSharding(mesh, spec), x.__getitem__)

    with jtile.use_backend("interpret"):
        print(json.dumps(list(losses(place))))
