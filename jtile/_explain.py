"""`explain`: what each jtile call in a function will do."""

from __future__ import annotations

import collections
import dataclasses
import functools
import inspect
import os
import pathlib
import textwrap
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.core
import numpy as np
from jax.interpreters import partial_eval

from jtile import _dispatch, _values
from jtile._dispatch import Dispatch
from jtile._operands import Types, is_quantized
from jtile._operations import own_arithmetic
from jtile._targets import Rehearsal
from pallas_kernels.space.device import Device
from pallas_kernels.space.schedule import Schedule
from pallas_kernels.targets import grid, hopper, ir

type Call = tuple[Dispatch, Types]

_ARRAYS = jax.Array, jax.ShapeDtypeStruct, np.ndarray
_KINDS = "empty", "partial", "full"


def explain(
    fn: Callable[..., Any],
    /,
    *args: Any,
    picture: str | os.PathLike[str] | None = None,
    in_detail: bool | None = None,
    assembly: str | os.PathLike[str] | None = None,
    **kwargs: Any,
) -> None:
    """Prints each jtile call in `fn(*args, **kwargs)`: its backend and why, its plan, its copies.

    No kernel runs, so arguments may be `jax.ShapeDtypeStruct`s, and `backend="hopper"` can be
    explained on any machine. Equal calls are printed once, with their number. For attention, it
    also counts the tiles of the first such call's mask, if concrete arguments decide that.

    `picture` names an SVG, PNG or PDF file in which to draw how each kernel's levels cut its
    problem, and each such mask. That needs Matplotlib: install the `plot` extra.

    `in_detail` adds every decision in each Hopper kernel's plan and its layout conversions. It also
    compiles the kernel, to report its registers and spills. `assembly` names a folder in which to
    write each such kernel's PTX and SASS. Both need the `cuda` extra but no GPU, and SASS needs the
    package `nvidia-cuda-nvdisasm`. If `fn` has a parameter of either name, it gets that argument.
    """
    if in_detail is not None and "in_detail" in inspect.signature(fn).parameters:
        kwargs["in_detail"], in_detail = in_detail, None
    if assembly is not None and "assembly" in inspect.signature(fn).parameters:
        kwargs["assembly"], assembly = assembly, None
    every = list(_calls_with_values(fn, args, kwargs))
    found = collections.Counter(call for call, _ in every)
    masks = {call: _mask(call, values) for call, values in dict(every[::-1]).items()}
    rehearsals = {call: _rehearsal(call) for call in found}
    details = _Details(bool(in_detail), None if assembly is None else pathlib.Path(assembly))
    reports = [
        _report(call, count, rehearsals[call], masks[call], details)
        for call, count in found.items()
    ]
    print("\n\n".join(reports) or "The function makes no jtile call.")
    if assembly is not None and not details.written:
        raise ValueError(
            "explain: no call runs a Hopper kernel, so there is no assembly to write; on any "
            "machine, explain under jtile.use_backend('hopper')."
        )
    if picture is not None:
        known = [x for x in masks.values() if isinstance(x, np.ndarray)]
        _draw(list(filter(None, rehearsals.values())), known, picture)


def _rehearsal(call: Call) -> Rehearsal | None:
    backend, _ = backend_of(call)
    return None if backend == "xla" else _dispatch.rehearse(call[0], backend, call[1])


def _draw(
    rehearsals: list[Rehearsal], masks: list[np.ndarray], file: str | os.PathLike[str]
) -> None:
    kernels = [
        (
            f"{program.name} over {program.partition.sizes}",
            Schedule(program.partition, each.device.sms),
        )
        for each in rehearsals
        for program in each.programs
    ]
    if not kernels and not masks:
        raise ValueError(
            "explain: no call runs a kernel, so there is no picture to draw; on any machine, "
            "explain under jtile.use_backend('hopper')."
        )
    from jtile import _picture  # Matplotlib is optional, and slow to import.

    _picture.draw(kernels, [(_shares(x), x[0, 0]) for x in masks], file)


def calls(fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> list[Call]:
    """The live jtile calls in a function, with the shapes that one device sees."""
    return [call for call, _ in _calls_with_values(fn, args, kwargs)]


def _calls_with_values(
    fn: Callable[..., Any], args: Any, kwargs: Any
) -> Iterator[tuple[Call, Any]]:
    leaves, tree = jax.tree.flatten((args, kwargs))
    arrays = {n: x for n, x in enumerate(leaves) if isinstance(x, _ARRAYS)}

    def call(arrays: dict[int, jax.Array]) -> Any:  # Other arguments stay as they are.
        args, kwargs = tree.unflatten([arrays.get(n, x) for n, x in enumerate(leaves)])
        return fn(*args, **kwargs)

    jaxpr = jax.jit(call).trace(arrays).lojax.jaxpr
    live, _ = partial_eval.dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars), instantiate=True)
    is_abstract = jax.ShapeDtypeStruct, jax.core.Tracer
    inputs = [
        _values.unknown if isinstance(x, is_abstract) else _values.known(x) for x in arrays.values()
    ]
    inputs = [_values.unknown] * (len(live.invars) - len(inputs)) + inputs
    for equation, values in _values.dispatches(live, inputs):
        types = Types.of(equation.params["tree"].unflatten(x.aval for x in equation.invars))
        yield (equation.params["dispatch"], types), values


def _mask(call: Call, values: Any) -> np.ndarray | str | None:
    """The kinds of the tiles of a call's mask, if it has one; or why they are not known."""
    try:
        with own_arithmetic():
            kinds = call[0].operation.tile_kinds(call[1], values)
    except _values.UnknownError:
        return "its tiles depend on values that are abstract here; pass arrays to count them"
    return None if kinds is None else np.asarray(kinds)


def _shares(kinds: np.ndarray | str) -> str:
    if isinstance(kinds, str):
        return f"mask: {kinds}"
    shares = (f"{(kinds == n).mean():.1%} {name}" for n, name in enumerate(_KINDS))
    return f"mask: of its {kinds.shape[2]}x{kinds.shape[3]} tiles, {', '.join(shares)}"


def backend_of(call: Call) -> tuple[Any, str]:
    """The backend that a call gets, and why. One that it names is taken to be present."""
    dispatch, arrays = call
    return dispatch.choose(
        [_dispatch.PLATFORMS.get(dispatch.backend or "", _dispatch.platform())], list(arrays)
    )


def _report(
    call: Call, count: int, rehearsal: Rehearsal | None, mask: Any, details: _Details
) -> str:
    dispatch, arrays = call
    operands = ", ".join(
        f"{x.format if is_quantized(x) else x.dtype}{list(x.shape)}" for x in arrays
    )
    backend, why = backend_of(call)
    lines = [f"backend: {backend} ({why})", *([] if mask is None else [_shares(mask)])]
    if rehearsal:
        for program in rehearsal.programs:
            lines += _kernel(program, dispatch.device if backend == "hopper" else None, details)
        if not rehearsal.programs:
            lines.append("no kernel: an operand is empty")
        lines.append(f"copies: {'; '.join(rehearsal.copies) or 'none'}")
    title = f"{dispatch.operation.name}({operands})" + f", {count} times" * (count > 1)
    return title + "\n" + textwrap.indent("\n".join(lines), "  ")


def _kernel(program: ir.Program, device: Device | None, details: _Details) -> list[str]:
    partition = program.partition
    lines = [
        f"kernel {program.name} over {partition.sizes}",
        textwrap.indent(str(partition.levels), "  "),
    ]
    outs = {out.operand: program.share(d) for d in program.all(ir.Drain) for out in d.outs}
    lines += [f"{out.name}: {share}" for out, share in outs.items() if share.partial]
    if device is None:
        return [*lines, f"on-chip memory: {grid.vmem_bytes(program)} bytes"]
    plan = hopper.plan_kernel(program, device)
    schedule = plan.schedule
    tiles = f"up to {schedule.tiles}" if partition.ragged_digit else schedule.tiles
    return [
        *lines,
        f"shared memory: {plan.shared_bytes} of {device.shared_bytes} bytes",
        *(f"merge workspace: {n} bytes" for n in [plan.workspace_bytes] if n),
        f"waves: {schedule.waves:.2f} ({tiles} tiles on {device.sms} SMs)",
        *details.of(plan),
    ]


@dataclasses.dataclass
class _Details:
    """What only compiling a Hopper kernel can tell, and the rest of its plan."""

    is_wanted: bool
    folder: pathlib.Path | None
    written: int = 0

    def of(self, plan: hopper.KernelPlan) -> Iterator[str]:
        if self.is_wanted:
            yield from plan.decisions()
        elif self.folder is None:
            return
        types = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in plan.program.arguments]
        with jax.enable_x64(False), own_arithmetic():
            launch = functools.partial(hopper.launch, plan)
            reports = hopper.compile_for_sm90(launch, types, disassemble=bool(self.folder))
        for report in reports:
            name = report.name.removesuffix("_mosaic_gpu_kernel")
            line = f"compiled {name}: {report.registers} registers at launch"
            line += f", {report.spill_store_bytes} bytes spilled"
            line += ", wgmma serialised" * report.wgmma_serialized
            yield line + (f"; {self._write(self.folder, name, report)}" if self.folder else "")

    def _write(self, folder: pathlib.Path, name: str, report: hopper.KernelReport) -> str:
        folder.mkdir(parents=True, exist_ok=True)
        self.written += 1
        ptx = folder / f"{self.written}_{name}.ptx"
        ptx.write_text(report.ptx)
        if report.sass is None:
            return f"wrote {ptx}, but no SASS: install nvidia-cuda-nvdisasm"
        ptx.with_suffix(".sass").write_text(report.sass)
        return f"wrote {ptx} and {ptx.with_suffix('.sass').name}"
