"""The code in the README and the docs runs."""

import pathlib
import re

from absl.testing import absltest, parameterized

ROOT = pathlib.Path(__file__).parents[1]
BLOCK = re.compile(r"```python\n(.*?)```", re.DOTALL)
PAGES = [
    p for p in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))) if BLOCK.search(p.read_text())
]


class DocsTest(parameterized.TestCase):
    @parameterized.parameters(str(page.relative_to(ROOT)) for page in PAGES)
    def test_a_pages_examples_run_in_order(self, page):
        names = {}
        exec("\n".join(BLOCK.findall((ROOT / page).read_text())), names)
        self.assertIn("jtile", names)


if __name__ == "__main__":
    absltest.main()
