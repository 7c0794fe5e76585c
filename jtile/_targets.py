"""Targets: what an operation hands its kernels to."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jtile import _tuning_file
from jtile._backends import Backend
from pallas_kernels.space.codes import Packed
from pallas_kernels.space.device import Device
from pallas_kernels.targets import grid, hopper, ir
from pallas_kernels.tile import Kernel


@dataclasses.dataclass(frozen=True)
class Target:
    """Runs kernels on a backend other than xla.

    `interpreter` holds the parameters of Pallas's checking interpreter for the backend, for tests.
    """

    backend: Backend
    device: Device
    interpreter: Any = None

    def launch(self, kernel: Kernel, inputs: Sequence[Any], **outputs: Any) -> list[jax.Array]:
        """Runs a kernel. `outputs` are as `Kernel.bind` takes them.

        A packed output gives its codes and then its scales.
        """
        program = kernel.trace(kernel.bind(inputs, outputs))
        if self.backend == "tpu":
            orders = {o.name: grid.tpu_order(program, o) for o in program.operands if o.axes}
            if any(o.axes and o.axes != orders[o.name] for o in program.operands):
                return self._launch_reordered(kernel, program, orders, inputs, outputs)
        given = [outputs[out.name] for out in program.outputs if out.is_initialised]
        arrays = [part for x in inputs for part in (x.arrays if isinstance(x, Packed) else [x])]
        arrays = [x.reshape(o.shape) for x, o in zip(arrays, program.inputs, strict=True)]
        with jax.enable_x64(False):
            return self._run(program, [*arrays, *given])

    def _launch_reordered(
        self,
        kernel: Kernel,
        program: ir.Program,
        orders: Mapping[str, Any],
        inputs: Sequence[Any],
        outputs: Mapping[str, Any],
    ) -> list[jax.Array]:
        """Runs a kernel on transposed copies whose axes are in `orders`."""
        moves = {
            o.name: [(o.axes or ()).index(a) for a in orders.get(o.name, ())]
            for o in program.operands
        }
        for name in (name for name, move in moves.items() if move != sorted(move)):
            self.note(f"{name} is transposed so that its batch axes come first")
        inputs = [
            x if moves[name] == sorted(moves[name]) else x.transpose(moves[name])
            for (name, _), x in zip(kernel.operands, inputs, strict=False)
        ]
        outs = {
            o.name: outputs[o.name].transpose(moves[o.name])
            if o.is_initialised
            else jax.ShapeDtypeStruct([o.shape[i] for i in moves[o.name]], o.dtype)
            for o in program.outputs
        }
        operands = tuple(
            (name, axes if moves[name] == sorted(moves[name]) else orders[name])
            for name, axes in kernel.operands
        )
        results = self.launch(dataclasses.replace(kernel, operands=operands), inputs, **outs)
        return [
            x.transpose(np.argsort(moves[name]).tolist())
            for name, x in zip(outs, results, strict=True)
        ]

    def _run(self, program: ir.Program, arrays: list[jax.Array]) -> list[jax.Array]:
        if self.backend == "hopper":
            return hopper.launch(hopper.plan_kernel(program, self.device), arrays, self.interpreter)
        if self.backend == "tpu":
            grid.check_for_tpu(program)
        return grid.launch(program, arrays, self.interpreter or self.backend == "interpret")

    def choose[P](
        self, problem: Hashable, candidates: Callable[..., Sequence[P]]
    ) -> tuple[P | None, P]:
        """The plan that was tuned for a problem, if one was, and the default plan."""
        plans = candidates(problem, self.backend, self.device)
        return _tuning_file.lookup(self.key, str(problem), type(plans[0])), plans[0]

    @property
    def key(self) -> str:
        """What tuned plans are filed under."""
        is_gpu = self.backend == "hopper"
        return f"{self.device.kind}, {self.device.sms} SMs" if is_gpu else self.backend

    def note(self, copy: str) -> None:
        """Declares a copy that an operation makes of an operand, for `explain`."""


@dataclasses.dataclass(frozen=True)
class Rehearsal(Target):
    """Plans and checks each kernel, keeps what `explain` prints, and traces it if `emits`."""

    emits: bool = False
    programs: list[ir.Program] = dataclasses.field(default_factory=list)
    choices: dict[Hashable, Sequence[Any]] = dataclasses.field(default_factory=dict)
    copies: list[str] = dataclasses.field(default_factory=list)

    def _run(self, program: ir.Program, arrays: list[jax.Array]) -> list[jax.Array]:
        if self.backend == "hopper":
            plan = hopper.plan_kernel(program, self.device)
            self.copies.extend(plan.copies)
            if self.emits:
                hopper.launch(plan, arrays)
        elif self.backend == "tpu":
            grid.check_for_tpu(program)
        self.programs.append(program)
        return [jnp.zeros(out.shape, out.dtype) for out in program.outputs]

    def choose[P](
        self, problem: Hashable, candidates: Callable[..., Sequence[P]]
    ) -> tuple[P | None, P]:
        self.choices[problem] = candidates(problem, self.backend, self.device)
        return super().choose(problem, candidates)

    def note(self, copy: str) -> None:
        self.copies.append(copy)
