"""Chooses a few rows of options in which every pair of values meets at least once.

The choice is greedy, and depends only on the order of the options and of their values, so every
process makes the same rows.
"""

import collections
import inspect
import itertools


def all_pairs(options, rules=(), each=None):
    """Rows that obey `rules`, and hold every pair of values that any such row can hold.

    Args:
        options: The values of each option, by its name.
        rules: Predicates that every row must satisfy. Their parameters are named after options.
        each: More options, whose values must all appear but need not meet every other value.

    Returns:
        A list of dictionaries, each with a value for every option.
    """
    values = {**options, **(each or {})}
    domains = {name: range(len(own)) for name, own in values.items()}
    tables = [_table(rule, values) for rule in rules]
    choices = [(name, index) for name in values for index in domains[name]]
    paired = [choice for choice in choices if choice[0] in options]
    paired.sort(key=lambda choice: -len(values[choice[0]]))  # The hardest pairs come first.
    wanted = [(a, b) for a, b in itertools.combinations(paired, 2) if a[0] != b[0]]
    wanted += [(choice, choice) for choice in choices]
    unmet = collections.defaultdict(set)
    for a, b in wanted:
        unmet[a].add(b)
        unmet[b].add(a)

    rows = []
    for a, b in wanted:
        if b not in unmet[a]:
            continue
        row = _complete(domains, dict([a, b]), tables, unmet)
        if row is None:
            unmet[a].discard(b)
            unmet[b].discard(a)
            continue
        for choice in row.items():
            unmet[choice].difference_update(row.items())
        rows.append({name: values[name][index] for name, index in row.items()})
    return rows


def _table(rule, values):
    """The options that a rule reads, and the combinations of their indices that it allows."""
    names = tuple(inspect.signature(rule).parameters)
    indices = itertools.product(*(range(len(values[name])) for name in names))
    combinations = itertools.product(*(values[name] for name in names))
    return names, [i for i, each in zip(indices, combinations, strict=True) if rule(*each)]


def _complete(domains, chosen, tables, unmet):
    """A valid row that has the `chosen` indices and many unmet pairs, or None if there is none."""
    domains = _narrowed(domains | {name: [i] for name, i in chosen.items()}, tables, set(chosen))
    if domains is None:
        return None
    if len(chosen := {n: own[0] for n, own in domains.items() if len(own) == 1}) == len(domains):
        return chosen if all(tuple(map(chosen.get, n)) in rows for n, rows in tables) else None

    def gain(choice):
        own = unmet[choice]
        return len(own.intersection(chosen.items())) + (choice in own), len(own)

    free = [(name, index) for name in domains if name not in chosen for index in domains[name]]
    name, _ = max(free, key=gain)
    for index in sorted(domains[name], key=lambda index: gain((name, index)), reverse=True):
        if row := _complete(domains, {name: index}, tables, unmet):
            return row
    return None


def _narrowed(domains, tables, changed):
    """`domains` without the indices that some rule cannot allow, or None if that empties one."""
    while changed:
        affected, changed = [table for table in tables if changed.intersection(table[0])], set()
        for names, rows in affected:
            for place, name in enumerate(names):
                own = set(domains[name])
                rows = [row for row in rows if row[place] in own]
            if not rows:
                return None
            for name, column in zip(names, zip(*rows, strict=True), strict=True):
                if len(kept := sorted(set(column))) < len(domains[name]):
                    domains[name] = kept
                    changed.add(name)
    return domains
