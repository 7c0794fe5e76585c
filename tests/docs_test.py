"""The code in the README and the docs runs."""

import contextlib
import pathlib
import re
import tempfile

from absl.testing import absltest, parameterized

ROOT = pathlib.Path(__file__).parents[1]
BLOCK = re.compile(r"```python\n(.*?)```", re.DOTALL)
PAGES = [
    p for p in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))) if BLOCK.search(p.read_text())
]


def run(page):
    """The names that a page's examples define."""
    names = {}
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        exec("\n".join(BLOCK.findall(page.read_text())), names)
    return names


class DocsTest(parameterized.TestCase):
    @parameterized.parameters(str(page.relative_to(ROOT)) for page in PAGES)
    def test_a_pages_examples_run_in_order(self, page):
        self.assertIn("jtile", run(ROOT / page))

    def test_links_lead_to_a_page_and_a_heading(self):
        for page in (ROOT / "README.md", *ROOT.glob("docs/*.md")):
            for name, anchor in re.findall(
                r"\]\(([\w/]+\.md)?#?([\w-]*)\)", BLOCK.sub("", page.read_text())
            ):
                text = (page.parent / name if name else page).read_text().lower()
                headings = [
                    re.sub(r"[^\w -]", "", x).replace(" ", "-")
                    for x in re.findall(r"^#+ (.*)", text, re.M)
                ]
                self.assertIn(anchor, ["", "LICENSE", *headings], f"{page.name} links to {name}")


if __name__ == "__main__":
    absltest.main()
