"""A mixture of experts, its tangent and its gradients, as operations on named arrays.

Letters spell an array's axes, as in `products`; `t` stands for any number of axes of tokens, and
`k` is a token's choices. A tangent or cotangent has `d` before its array's name.
"""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.ad_checkpoint import checkpoint_name

from jtile import _elementwise, _operands
from jtile._elementwise import Elementwise
from jtile._experts.passes import BRANCHES, Passes
from jtile._experts.products import kept_dtype
from jtile._operations import OUTPUT, SAVED, Apply, Assignment, Operation, Signature, summed
from jtile._products import factors, numerics
from jtile._products.contraction import Contraction
from jtile._targets import Target

_LETTERS = {
    "x": "th",
    "choices": "tk",
    "weights": "tk",
    "w_gate": "ehi",
    "w_up": "ehi",
    "w_down": "eih",
    "b_gate": "ei",
    "b_up": "ei",
    "out": "th",
    "gate": "tki",
    "up": "tki",
    "shard": "t",
}
_SAVED = (*BRANCHES, "shard")


def _letters(name: str) -> str:
    """The scalars that the activation closes over have none."""
    return _LETTERS.get(name.removeprefix("d"), "")


@dataclasses.dataclass(frozen=True)
class Experts(Operation):
    """From the arrays named `inputs` to those named `outputs`. It is one of three things:

    - The mixture, which gives `out`, and for a derivative also the branches `gate` and `up`.
    - Its tangent, which takes those branches and tangents such as `dx`, and gives `dout`.
    - That one's transpose, which takes `dout` and gives gradients such as `dx`.

    Each device sorts its own tokens, so the saved branches make sense only to a backward pass that
    splits the tokens as the forward one did. Nothing promises that on a mesh. There, `shard` is
    saved too: it tells how they were split, and if that has changed the branches are made again.

    Attributes:
        glu: The activation, of both branches and then of the inputs `scalar0`, `scalar1`...
        leading: How many axes of tokens there are.
        pullback: That of `glu`, in a derivative.
    """

    glu: Elementwise
    precision: Any
    leading: int
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    dtypes: tuple[np.dtype, ...]
    pullback: Elementwise | None = None

    name = "moe"

    def __post_init__(self) -> None:
        def labels(name: str) -> tuple[int, ...]:
            own = _letters(name)
            return (*range(self.leading * ("t" in own)), *map(ord, own.removeprefix("t")))

        inputs, outputs = (tuple(map(labels, names)) for names in (self.inputs, self.outputs))
        whole = frozenset(map(ord, "kh"))
        replicated = frozenset(n for n, name in enumerate(self.outputs) if name == "shard")
        vars(self).update(signature=Signature(inputs, outputs, whole, replicated))

    def unserved(self, *arrays: Any) -> str | None:
        """It is the same for all passes, since each backend sorts rows for itself."""
        given = dict(zip(self.inputs, arrays, strict=True))
        primals = [x for name, x in given.items() if name[0] != "d" and name not in _SAVED]
        if reason := _operands.unserved(primals) or numerics.unserved([x.dtype for x in primals]):
            return reason
        if math.prod(given["choices"].shape) > _operands.MAX_AXIS:
            return f"no kernel serves more than {_operands.MAX_AXIS} choices in all"
        chosen = factors.numerics_of([given["x"]] * 2, (), (), given["x"].dtype, self.precision)
        return chosen if isinstance(chosen, str) else None

    @property
    def first_alone(self) -> Experts | None:
        alone = dataclasses.replace(self, outputs=("out",), dtypes=self.dtypes[:1])
        return alone if self.outputs[0] == "out" else None

    def admits(self, label: int, axes: tuple[Any, ...], assignment: Assignment) -> bool:
        """The devices that split the experts may split the tokens too."""
        partners = range(self.leading) if label == ord("e") else [ord("e")] * (label < self.leading)
        others = {other: taken for other, taken in assignment.items() if other not in partners}
        return super().admits(label, axes, others)

    def across(self, run: Apply, axes: Assignment, first: Any, arrays: Any) -> Any:
        """Devices that split the experts gather their tokens, and each runs its own on them all.

        Any device might get every row, so no branches are saved: they would grow with the mesh.
        """
        if not (experts := axes.get(ord("e"))):
            return None
        dims = [(n, tuple(a for a in axes.get(n, ()) if a in experts)) for n in range(self.leading)]
        dims = [(dim, shared) for dim, shared in dims if shared]

        def gathered(name: str, x: Any) -> Any:
            for dim, shared in dims if "t" in _letters(name) else ():
                x = lax.all_gather(x, shared, axis=dim, tiled=True)
            return x

        def finished(name: str, like: Any, labels: Any) -> jax.Array:
            if name in _SAVED:  # No shard has this number, so any use makes them again.
                return jnp.full(like.shape, -1, like.dtype)
            x = results[name]
            for dim, shared in dims[::-1] if "t" in _letters(name) else ():
                x = lax.psum_scatter(x, shared, scatter_dimension=dim, tiled=True)
            return summed(x, axes, labels)

        pairs = zip(self.inputs, arrays, strict=True)
        given = {name: gathered(name, x) for name, x in pairs if name not in _SAVED}
        given["choices"] -= first(ord("e"))  # Other devices' choices then add nothing.
        pairs = zip(self.outputs, self.dtypes, strict=True)
        results = self._call(run, given, {name: x for name, x in pairs if name not in _SAVED})
        return list(map(finished, self.outputs, self.results(arrays), self.signature.outputs))

    def typical(self, arrays: Sequence[Any]) -> Sequence[Any]:
        given = dict(zip(self.inputs, arrays, strict=True))
        choices = np.random.default_rng(0).integers(0, len(given["w_down"]), given["choices"].shape)
        given["choices"] = jnp.asarray(choices, jnp.int32)
        if "shard" in given:
            given["shard"] = jnp.full_like(given["shard"], _shard(arrays[0]))
        return list(given.values())

    def expected(self, target: Target, *arrays: Any) -> Sequence[Any]:
        """By the plans in force, for the plain products would not fit in memory."""
        return self.run(target, *arrays)

    def reference(self, *arrays: Any) -> list[jax.Array]:
        return self.run(None, *arrays)

    def run(
        self, target: Target | None, *arrays: Any, apply: Apply = Contraction.reference
    ) -> list[jax.Array]:
        types = self.results(arrays)
        if any(0 in x.shape for x in arrays):
            return [jnp.zeros(x.shape, x.dtype) for x in types]
        given = {
            name: lax.collapse(x[None], 0, 1 + self.leading) if "t" in _letters(name) else x
            for name, x in zip(self.inputs, arrays, strict=True)
        }
        passes = Passes(target, apply, self.precision, self.glu, given)
        shard = _shard(arrays[0]) if "shard" in (*given, *self.outputs) else 0
        if self.pullback is None:
            results = passes.forward(saves="gate" in self.outputs)
            results["shard"] = jnp.full(len(given["x"]), shard, jnp.int32)
        elif "dout" in self.outputs:
            results = {"dout": passes.tangent(self.pullback, _branches(passes, shard))}
        else:
            wanted = dict(zip(self.outputs, self.dtypes, strict=True))
            results = passes.gradients(self.pullback, _branches(passes, shard), wanted)
        pairs = zip(self.outputs, types, strict=True)
        return [results[name].reshape(x.shape).astype(x.dtype) for name, x in pairs]

    def batch(self, apply: Apply, arrays: Sequence[Any], dims: Sequence[int | None]) -> Any:
        """More tokens join the others. Anything else takes a call for each index."""
        moving = [name for name, dim in zip(self.inputs, dims, strict=True) if dim is not None]
        if self.outputs != ("out",) or not all("t" in _letters(name) for name in moving):
            return self.each_in_turn(apply, arrays, dims)
        size = _operands.batch_size(arrays, dims)
        arrays = [
            _operands.with_batch_first(x, dim, size) if "t" in _letters(name) else x
            for name, x, dim in zip(self.inputs, arrays, dims, strict=True)
        ]
        return apply(dataclasses.replace(self, leading=self.leading + 1), *arrays), [0]

    def _call(
        self, apply: Apply, given: Mapping[str, Any], outputs: Mapping[str, Any], **changes: Any
    ) -> dict[str, Any]:
        """`outputs` gives the dtype of each."""
        names = {"inputs": tuple(given), "outputs": tuple(outputs)}
        other = dataclasses.replace(self, **names, dtypes=tuple(outputs.values()), **changes)
        return dict(zip(outputs, apply(other, *given.values()), strict=True))

    def jvp(self, apply: Apply, arrays: Sequence[Any], tangents: Sequence[Any]) -> Any:
        given = dict(zip(self.inputs, arrays, strict=True))
        moves = {f"d{n}": x for n, x in zip(self.inputs, tangents, strict=True) if x is not None}
        if self.pullback is not None:
            results = apply(self, *arrays)
            return results, self.plain_tangents(arrays, tangents, self._unsaved(apply), results)
        if not moves:
            return apply(self, *arrays), [None] * len(self.outputs)
        place = _elementwise.Place.of(list(map(jax.typeof, jax.tree.leaves(arrays))))
        outputs = {"out": self.dtypes[0]} | dict.fromkeys(BRANCHES, kept_dtype(self.dtypes[0]))
        if "shard" in self.outputs or _may_split(place.mesh):
            outputs["shard"] = np.dtype(np.int32)
        results = self._call(apply, given, outputs)
        results = {
            n: checkpoint_name(x, SAVED if n in _SAVED else OUTPUT) for n, x in results.items()
        }
        saved = {name: x for name, x in results.items() if name in _SAVED}
        outputs, pullback = {"dout": self.dtypes[0]}, self.glu.pullback(place)
        dout = self._call(apply, given | saved | moves, outputs, pullback=pullback)["dout"]
        return [results[name] for name in self.outputs], [dout, *[None] * len(self.outputs[1:])]

    def _unsaved(self, apply: Apply) -> Callable[..., Any]:
        """For a second derivative: the definition from the other inputs, by separate products."""

        def definition(*arrays: Any) -> list[jax.Array]:
            given = {n: x for n, x in zip(self.inputs, arrays, strict=True) if n not in _SAVED}
            own = dataclasses.replace(self, inputs=tuple(given))
            return own.run(None, *given.values(), apply=functools.partial(apply, free=True))

        return definition

    def transpose(
        self, apply: Apply, cotangents: Any, arrays: Sequence[Any], wanted: Sequence[int]
    ) -> Any:
        given = {n: x for n, x in zip(self.inputs, arrays, strict=True) if n[0] != "d"}
        dtypes = {self.inputs[number]: arrays[number].dtype for number in wanted}
        return list(self._call(apply, given | {"dout": cotangents[0]}, dtypes).values())


def _shard(x: Any) -> int:
    """Stands for the shape of one device's tokens. Shards are equal blocks, so it fixes them."""
    return hash(tuple(n if isinstance(n, int) else 0 for n in x.shape)) % 2**31


def _may_split(mesh: Any) -> bool:
    """Under `jit(in_shardings=...)` the types show no mesh, though the program has one."""
    sizes = (mesh.shape[axis] for axis in (*mesh.explicit_axes, *mesh.auto_axes))
    return (jax.device_count() if mesh.empty else math.prod(sizes)) > 1


def _branches(passes: Passes, shard: int) -> list[jax.Array]:
    """Those that were saved, unless their rows were sorted among other tokens."""
    given = passes.given
    if "gate" not in given:
        return passes.up(saves=True)[1:]
    saved = [lax.collapse(given[name], 0, 2) for name in BRANCHES]
    if "shard" not in given:
        return saved
    # A loop of at most one step: `lax.cond` would copy what it keeps.
    start = given["shard"][0] != shard, saved
    return lax.while_loop(lambda x: x[0], lambda _: (False, passes.up(saves=True)[1:]), start)[1]
