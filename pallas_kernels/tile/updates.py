"""Updates in place: outputs that start from an array, and that the body also reads.

A read gives the values that the output started with. That is sure only if no write can come first,
whether this worker's own or another's.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from jax.extend import core

from pallas_kernels.space import shares
from pallas_kernels.targets import ir


def check(program: ir.Program) -> None:
    """Refuses a read that might see a write."""
    added = {out.operand for drain in program.all(ir.Drain) if drain.adds for out in drain.outs}
    written = set()
    for operation in _in_order(program.body):
        outs = [out.operand for out in operation.outs] if isinstance(operation, ir.Drain) else []
        for view in (view for view in ir.views_read(operation) if view.operand.is_output):
            share, name = shares.share(program.partition, view.axes), view.operand.name
            # Cuts of axes that the output lacks, between workers that share no barrier.
            others = [d for d in share.digits + share.idle if d not in program.partition.layout]
            fault = None
            if view.operand in added:
                fault = "also added to, by any worker at any time; store the sum instead"
            elif view.operand in written:
                fault = "may have been written by then; load it first, and keep the new value"
            elif (others or not share.is_local) and view.operand not in outs:
                fault = (
                    "several workers share its cells, one of which may have written them; pass it "
                    "as an argument of the drain that writes it, or cut only axes that it has"
                )
            if fault:
                raise ValueError(f"{program.name}: the output {name} is read, but {fault}.")
        written.update(outs)


def _in_order(code: ir.Code) -> Iterator[Any]:
    """The operations in an order in which they may run.

    A lax loop's step is listed twice, for its next turn can read what this one wrote. A walk's is
    not: each of its steps has its own cells.
    """
    for equation in code.equations:
        if equation.primitive is ir.tile_p:
            yield (operation := ir.operation_of(equation, equation.invars))
            yield from _in_order(operation.step.code) if isinstance(operation, ir.Loop) else ()
        for _ in range(2 if equation.primitive.name in ("while", "scan") else 1):
            for jaxpr in core.jaxprs_in_params(equation.params):
                yield from _in_order(ir.Code.of(jaxpr))
