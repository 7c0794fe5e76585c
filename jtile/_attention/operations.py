"""Attention, its tangent, and its gradients, as operations on named arrays.

Letters spell an array's axes: batch, query time `t`, key time `s`, query heads `h`, key heads `g`,
the head sizes `d` and `e`, and the rows `R` and columns `C` of a mask's tiles. Each axis of a
function's table has a letter of its own. A tangent or cotangent has `d` before its array's name.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.ad_checkpoint import checkpoint_name

from jtile import _operands
from jtile._attention import block_masks, reference, tilings, visits
from jtile._attention.passes import Passes
from jtile._attention.ring import Ring
from jtile._backends import Backend
from jtile._operations import OUTPUT, SAVED, Apply, Assignment, Operation, Signature, summed
from jtile._targets import Target
from pallas_kernels.attention import masks, scores
from pallas_kernels.attention.axes import M, N
from pallas_kernels.attention.options import Options
from pallas_kernels.attention.softmax import LOG2E
from pallas_kernels.space.axes import Space

_LETTERS = {"q": "bthd", "k": "bsgd", "v": "bsge", "out": "bthe", "lse": "bht", "peak": "bht"}
_DTYPES = tuple(map(np.dtype, (jnp.bfloat16, jnp.float16, jnp.float32)))


def unserved(q: Any, e: int, precision: Any, is_differentiated: bool = False) -> str | None:
    """Why no kernel attends with these queries to values of size `e`, if none does."""
    if reason := _operands.unserved((q,)):
        return reason
    if 0 in (q.shape[-1], e):
        return "no kernel serves empty heads"
    if q.dtype not in _DTYPES:
        return f"no kernel serves {q.dtype}"
    if max(q.shape[-1], e) > tilings.MAX_SUMS and (is_differentiated or q.dtype == np.float32):
        what = "derivatives of" if is_differentiated else "float32"
        return f"no kernel serves {what} heads larger than {tilings.MAX_SUMS}"
    if q.shape[-1] > tilings.MAX_HEAD_SIZES[0] or e > tilings.MAX_HEAD_SIZES[1]:
        return "no kernel serves keys larger than {} or values larger than {}".format(
            *tilings.MAX_HEAD_SIZES
        )
    if q.dtype == np.float32 and precision != (lax.Precision.DEFAULT,) * 2:
        return "the attention kernels multiply float32 as tf32, at the default precision"
    return None


def check_head_sizes(call: str, backend: Backend | None, *sizes: Any) -> None:
    pairs = zip(sizes, tilings.MAX_HEAD_SIZES, strict=True)
    if backend not in (None, "xla") and any(
        isinstance(n, int) and not 0 < n <= most for n, most in pairs
    ):
        raise ValueError(
            f"{call}: the head sizes are {sizes[0]} for keys and {sizes[1]} for values, and "
            "backend={!r} takes from 1 to {} and {}; use backend=None.".format(
                backend, *tilings.MAX_HEAD_SIZES
            )
        )


@dataclasses.dataclass(frozen=True)
class Attention(Operation):
    """From `inputs` to `outputs`, which say what it is: attention, a tangent, or gradients.

    Attributes:
        shares_keys: Whether there is one key head, which then need not be split as queries' are.
        mapped: How many axes `vmap` has put before every batch axis.
        saves: Whether anything reads the outputs `lse` and `peak`. If not, they may be zeros.
        moves_lse: Whether `lse` has a derivative.
        is_piece: Whether a derivative's `out`, `lse` and `peak` are over more keys than it has.
    """

    options: Options
    precision: Any
    inputs: tuple[str, ...]
    shares_keys: bool
    deterministic: bool
    dtypes: tuple[np.dtype, ...]
    outputs: tuple[str, ...]
    mapped: int = 0
    saves: bool = True
    moves_lse: bool = False
    is_piece: bool = False

    name = "dot_product_attention"

    def __post_init__(self) -> None:
        def labels(name: str) -> tuple[int, ...]:
            own = self.letters[name] if self.shares_keys else self.letters[name].replace("g", "h")
            own = own.replace("ts", "tS")  # A device has all the keys' cells for its queries.
            return (*range(self.mapped * ("b" in own)), *map(ord, own))

        inputs, outputs = (tuple(map(labels, names)) for names in (self.inputs, self.outputs))
        split = {*range(self.mapped), *map(ord, "bhts")}
        whole = frozenset(label for own in inputs + outputs for label in own) - split
        vars(self).update(signature=Signature(inputs, outputs, whole))

    @property
    def letters(self) -> dict[str, str]:
        own = _LETTERS | {x.name: x.letters for x in self.options.operands}
        return own | {f"d{name}": letters for name, letters in own.items()}

    def shapes(self, arrays: Sequence[Any]) -> list[tuple[int, ...]]:
        shapes = {name: x.shape for name, x in zip(self.inputs, arrays, strict=True)}
        *batch, t, heads, _ = shapes["q"]
        shapes |= dict.fromkeys(("lse", "peak"), (*batch, heads, t))
        shapes["out"] = (*batch, t, heads, shapes["v"][-1])
        return [shapes[name.removeprefix("d")] for name in self.outputs]

    def unserved(self, *arrays: Any) -> str | None:
        is_differentiated = "out" not in self.outputs
        reasons = [
            _operands.unserved(arrays[:3]),
            unserved(arrays[0], arrays[2].shape[-1], self.precision, is_differentiated),
            *(f"no kernel serves {x.dtype}" for x in arrays if x.dtype.itemsize > 4),
        ]
        given = dict(zip(self.inputs, arrays, strict=True))
        for each in self.options.masks + self.options.scores:
            if isinstance(each, masks.Function | scores.Function):
                mod: Any = each.mod
                reasons.append(block_masks.unserved_table([given[x.name] for x in each.tables]))
                reasons.append(
                    mod.unserved(is_differentiated and isinstance(each, scores.Function))
                )
        return next(filter(None, reasons), None)

    def typical(self, arrays: Sequence[Any]) -> Sequence[Any]:
        """Whole sequences under a window of 1024, with no tile that is wrongly marked as full."""
        given = dict(zip(self.inputs, arrays, strict=True))
        known = {"q_lengths": given["q"].shape[-3], "kv_lengths": given["k"].shape[-3]}
        known |= {"peak": 0, "scale": 0.125, "mask": True, "left": 1024}
        given |= {name: jnp.full_like(given[name], known[name]) for name in known.keys() & given}
        for name, x in given.items():
            if name.endswith(("_segments", "_kinds")):
                given[name] = jnp.sort(x) if name.endswith("_segments") else jnp.minimum(x, 1)
        return list(given.values())

    def expected(self, target: Target, *arrays: Any) -> Sequence[Any]:
        """By the plans in force, since random residuals are not those of the operands."""
        return self.run(target, *arrays)

    def _named(self, arrays: Sequence[Any]) -> dict[str, Any]:
        """By name, each with one batch axis."""
        return {
            name: x
            if x is None or "b" not in self.letters[name]
            else lax.collapse(x, 0, 1 + self.mapped)
            for name, x in zip(self.inputs, arrays, strict=True)
        }

    def tile_kinds(self, types: Any, values: Sequence[Callable[[], Any]]) -> jax.Array | None:
        q, k, *_ = types
        sizes, options = (
            Space({M: q.shape[-3], N: k.shape[-3]}),
            Options(1.0, masks=self.options.masks),
        )
        if (
            "out" not in self.outputs
            or not options.masks
            or self.unserved(*types)
            or not q.size * k.size
        ):
            return None
        needed = {x.name for x in options.operands if x.kind != "table"}
        pairs = zip(self.inputs, values, strict=True)
        arrays = self._named([jnp.asarray(value()) if n in needed else None for n, value in pairs])
        return visits.every_kind(reference.on_arrays(options, arrays), sizes)

    def _listed(self, results: Mapping[str, jax.Array], arrays: Sequence[Any]) -> list[jax.Array]:
        each = zip(self.outputs, self.shapes(arrays), self.dtypes, strict=True)
        return [results[name].reshape(shape).astype(dtype) for name, shape, dtype in each]

    def reference(self, *arrays: jax.Array) -> list[jax.Array]:
        given = self._named(arrays)

        def attend(changed: Mapping[str, jax.Array]) -> dict[str, jax.Array]:
            out, total, peak = reference.attention(
                self.options, self.precision, {**given, **changed}
            )
            if self.options.factor is not None:  # The kernel's peak is zero, or yet to be scaled.
                total, peak = total + peak * LOG2E, jnp.zeros_like(peak)
            own = {"out": out, "lse": total, "peak": peak}
            return self._share(own, given) if self.is_piece and "lse" in given else own

        if "out" in self.outputs:
            return self._listed(attend({}), arrays)
        moves = {name[1:]: x for name, x in given.items() if name[0] == "d"}
        if "dout" in self.outputs:
            results = jax.jvp(attend, [{name: given[name] for name in moves}], [moves])[1]
        else:
            primals = {name[1:]: given[name[1:]] for name in self.outputs}
            _, pull_back = jax.vjp(
                lambda own: {n: x for n, x in attend(own).items() if n in moves}, primals
            )
            (results,) = pull_back(moves)
        return self._listed({f"d{name}": x for name, x in results.items()}, arrays)

    def _share(self, own: Mapping[str, Any], given: Mapping[str, Any]) -> dict[str, jax.Array]:
        """What has the derivatives that these keys add to those of the whole's results."""
        log = reference.relative(own, given["peak"], reference.row_factor(self.options, given))
        share = jnp.exp2(log - jnp.where(given["lse"] > -jnp.inf, given["lse"], 0))
        out = share.mT[..., None] * (own["out"].astype(jnp.float32) - given["out"])
        return {"out": out.astype(own["out"].dtype), "lse": share * LOG2E}

    def admits(self, label: int, axes: tuple[Any, ...], assignment: Assignment) -> bool:
        if label == ord("s"):  # Keys go round the devices that split the queries.
            return axes == assignment.get(ord("t"))
        return super().admits(label, axes, assignment)

    def across(self, run: Apply, axes: Assignment, first: Any, arrays: Any) -> Any:
        if ord("t") not in axes:
            return None

        def attend(options: Options, given: Any, wanted: list[str]) -> dict[str, jax.Array]:
            dtypes = tuple(self.dtypes[self.outputs.index(name)] for name in wanted)
            piece = dataclasses.replace(
                self, options=options, inputs=tuple(given), outputs=tuple(wanted), dtypes=dtypes,
                mapped=0, saves=True, is_piece=True,
            )  # fmt: skip
            return dict(zip(wanted, run(piece, *given.values()), strict=True))

        own = self.options, self.letters, self._named(arrays), self.outputs
        results = Ring(attend, *own, axes[ord("t")], ord("s") in axes).results()
        pairs = zip(self.outputs, self.signature.outputs, strict=True)
        return self._listed({n: summed(results[n], axes, labels) for n, labels in pairs}, arrays)

    def run(self, target: Target, *arrays: jax.Array) -> list[jax.Array]:
        if not all(math.prod(x.shape) for x in arrays):
            return self.reference(*arrays)
        passes = Passes(target, self.options, self._named(arrays), self.letters)
        if "out" in self.outputs:
            return self._listed(passes.forward(self.saves), arrays)
        if "dout" in self.outputs:
            return self._listed(passes.tangent(), arrays)
        return self._listed(passes.gradients(self.outputs, self.deterministic), arrays)

    def batch(self, apply: Apply, arrays: Sequence[jax.Array], dims: Sequence[int | None]) -> Any:
        moving = [name for name, dim in zip(self.inputs, dims, strict=True) if dim is not None]
        if not all("b" in self.letters[name] for name in (*moving, *self.outputs)):
            return self.each_in_turn(apply, arrays, dims)
        size = _operands.batch_size(arrays, dims)
        arrays = [
            _operands.with_batch_first(x, dim, size) if "b" in self.letters[name] else x
            for name, x, dim in zip(self.inputs, arrays, dims, strict=True)
        ]
        results = apply(dataclasses.replace(self, mapped=self.mapped + 1), *arrays)
        return results, [0] * len(self.outputs)

    def _call(self, apply: Apply, given: Mapping[str, Any], outputs: Mapping[str, Any]) -> Any:
        other = dataclasses.replace(
            self,
            inputs=tuple(given),
            outputs=tuple(outputs),
            dtypes=tuple(x.dtype for x in outputs.values()),
            saves=True,
        )
        return apply(other, *given.values())

    def jvp(self, apply: Apply, arrays: Sequence[jax.Array], tangents: Sequence[Any]) -> Any:
        results = apply(dataclasses.replace(self, saves=True), *arrays)
        if "out" not in self.outputs:
            return results, self.plain_tangents(arrays, tangents, like=results)
        results = list(map(checkpoint_name, results, (OUTPUT, SAVED, SAVED)))
        given = dict(zip(self.inputs, arrays, strict=True))
        fixed = {"scale", *(x.name for x in Options(1.0, masks=self.options.masks).operands)}
        moves = {
            f"d{name}": move
            for name, move in zip(self.inputs, tangents, strict=True)
            if name not in fixed and move is not None
        }
        given |= dict(zip(self.outputs, results, strict=True)) | moves
        outputs = {"dout": results[0]} | ({"dlse": results[1]} if self.moves_lse else {})
        moved = list(self._call(apply, given, outputs)) if moves else []
        return results, moved + [None] * (len(results) - len(moved))

    def transpose(
        self, apply: Apply, cotangents: Any, arrays: Sequence[Any], wanted: Sequence[int]
    ) -> Any:
        given = {n: x for n, x in zip(self.inputs, arrays, strict=True) if n[0] != "d"}
        gradients = {self.inputs[number]: arrays[number] for number in wanted}
        return self._call(
            apply, given | dict(zip(self.outputs, cotangents, strict=True)), gradients
        )
