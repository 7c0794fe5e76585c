"""Finds instructions that touch a wgmma's sums while it may still be running.

ptxas can move a read of the sums above the wait for them, even though the PTX has the two in the
right order. The results are then wrong now and then, so the tests look for it in the SASS.
"""

import re

_LINE = re.compile(r"^(\.L\w+):|/\*[0-9a-f]{4,}\*/\s+(@!?\w+\s+)?(.*?)\s*;", re.MULTILINE)
_MOST_GROUPS = 8  # More than any wait leaves running.


def _after(text, running):
    """`running` has the registers of each committed group, and last those of the open one."""
    if product := re.match(r"[HIQ]GMMA\.64x(\d+)\S* R(\w+)", text):
        first = 0 if product[2] == "Z" else int(product[2])
        sums = range(first, first + int(product[1]) // 2 * (product[2] != "Z"))
        running = (*running[:-1], running[-1].union(sums), *[frozenset()] * ("gsb0" in text))
        if len(running) > _MOST_GROUPS:
            running = (running[0] | running[1], *running[2:])
    elif wait := re.match(r"WARPGROUP\.DEPBAR\.LE gsb0, (\w+)", text):
        running = running[-1 - int(wait[1], 16) :]
    return running


def early_uses(sass):
    """The text of each such instruction, on any path through the kernel."""
    instructions, labels = [], {}
    for label, guard, text in _LINE.findall(sass):
        if label:
            labels[label] = len(instructions)
        else:
            instructions.append((guard, text))
    found, seen, pending = set(), set(), [(0, (frozenset(),))]
    while pending:
        at, running = state = pending.pop()
        if state in seen or at == len(instructions):
            continue
        seen.add(state)
        guard, text = instructions[at]
        used = {int(number) for number in re.findall(r"\bR(\d+)", text)}
        if "GMMA" not in text and any(used & group for group in running):
            found.add(at)
        running = _after(text, running)
        if jump := re.match(r"BRA\S* (.*)`\((\S+)\)", text):
            pending.append((labels[jump[2]], running))
        if guard or (jump[1] if jump else not text.startswith(("EXIT", "BPT", "RET"))):
            pending.append((at + 1, running))
    return [instructions[at][1] for at in sorted(found)]
