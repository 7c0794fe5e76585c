"""500 random bodies in random layouts, on the GPU."""

from absl.testing import absltest, parameterized

from tests import bodies
from tests.hard.random_test import needs_hard_run


@needs_hard_run
class BodiesTest(parameterized.TestCase):
    @parameterized.parameters(range(500))
    def test_it_equals_the_interpreters(self, seed):
        bodies.case(seed).check("hopper")


if __name__ == "__main__":
    absltest.main()
