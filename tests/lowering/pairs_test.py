"""The generator, against a search of every combination."""

import inspect
import itertools
import random

from absl.testing import absltest, parameterized

from tests.lowering.pairs import all_pairs


def pairs_in(rows, names):
    pairs = list(itertools.combinations(names, 2))
    return {(a, row[a], b, row[b]) for row in rows for a, b in pairs}


def obeys(row, rules):
    return all(rule(*map(row.get, inspect.signature(rule).parameters)) for rule in rules)


class AllPairsTest(parameterized.TestCase):
    @parameterized.parameters(range(30))
    def test_rows_are_valid_and_hold_every_pair_that_a_valid_row_has(self, seed):
        rng = random.Random(seed)
        options = {name: range(rng.randint(1, 4)) for name in "abcde"}
        each = {"f": range(7)}
        triples = list(itertools.product(range(7), repeat=3))
        allowed = [{triple for triple in triples if rng.random() < 0.7} for _ in range(4)]
        rules = [
            lambda a, b, c: (a, b, c) in allowed[0],
            lambda c, d: (c, d, 0) in allowed[1],
            lambda e, d, a: (e, d, a) in allowed[2],
            lambda f, b: (f, b, 0) in allowed[3],
        ]
        values = options | each
        every = (dict(zip(values, x, strict=True)) for x in itertools.product(*values.values()))
        valid = [row for row in every if obeys(row, rules)]

        rows = all_pairs(options, rules, each)

        self.assertEmpty([row for row in rows if row not in valid])
        self.assertEqual(pairs_in(rows, options), pairs_in(valid, options))
        self.assertEqual({row["f"] for row in rows}, {row["f"] for row in valid})

    def test_a_pair_that_only_several_rules_forbid_is_left_out(self):
        rules = [lambda a, b: a <= b, lambda b, c: b <= c]
        rows = all_pairs(dict.fromkeys("abc", (0, 1)), rules)
        self.assertEqual({(row["a"], row["c"]) for row in rows}, {(0, 0), (0, 1), (1, 1)})

    def test_many_options_need_few_rows(self):
        options = {f"option{number}": range(3) for number in range(13)}
        rows = all_pairs(options)
        self.assertLen(pairs_in(rows, options), 9 * 13 * 12 // 2)
        self.assertLessEqual(len(rows), 22)

    def test_unpaired_options_share_their_rows(self):
        rows = all_pairs(dict(a=(0, 1), b=(0, 1)), each=dict(c=range(16), d=range(16)))
        self.assertLen(rows, 16)


if __name__ == "__main__":
    absltest.main()
