"""One step of AdamW, which updates the weights and both moments where they lie."""

import jax
import jax.numpy as jnp

import jtile

(N,) = jtile.axes("n")
LEVELS = jtile.Levels.leaf({N: 4}).lanes({N: 32}).warps({N: 4}).blocks(N)
B1, B2, EPSILON, DECAY = 0.9, 0.999, 1e-8, 1e-2


@jtile.kernel(LEVELS, settings=jtile.TABLE, grad=N, w=N, m=N, v=N)
def adamw(
    settings: jtile.Table, grad: jtile.Tile, w: jtile.Tile, m: jtile.Tile, v: jtile.Tile
) -> None:
    rate, first_debias, second_debias = settings[0], settings[1], settings[2]
    g, old = grad.load().astype(jnp.float32), w.load()
    mean, square = B1 * m.load() + (1 - B1) * g, B2 * v.load() + (1 - B2) * g * g
    move = mean * first_debias / (jnp.sqrt(square * second_debias) + EPSILON)
    w.store(old - rate * (move + DECAY * old))
    m.store(mean)
    v.store(square)


def update(state: tuple[jax.Array, ...], grad: jax.Array, rate: float, step: jax.Array) -> tuple:
    """The next `(w, m, v)`. Steps count from 1. Donate the state, and nothing is copied."""
    settings = jnp.stack([rate, 1 / (1 - B1**step), 1 / (1 - B2**step)])
    w, m, v = (x.ravel() for x in state)
    return tuple(x.reshape(grad.shape) for x in adamw(settings, grad.ravel(), w=w, m=m, v=v))
