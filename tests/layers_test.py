"""Imports point down only."""

import ast
import graphlib
import pathlib
import re

from absl.testing import absltest, parameterized

ROOT = pathlib.Path(__file__).parents[1]
PALLAS = r"jax\.experimental\.(pallas|mosaic)|jaxlib"
# For each folder, the first that matches: what of this project, Pallas and Flax it may import.
ALLOWED = {
    "jtile/nn": r"jtile$|jtile\.nn|flax",
    "jtile": r"jtile(?!\.nn)|pallas_kernels",
    "pallas_kernels/space": r"pallas_kernels\.space",
    "pallas_kernels/targets": rf"pallas_kernels\.(space|targets)|{PALLAS}",
    "pallas_kernels/tile": r"pallas_kernels\.(space|targets|tile)",
    "pallas_kernels/attention": r"pallas_kernels\.(space|tile|attention)",
    "pallas_kernels/linear_attention": r"pallas_kernels\.(space|tile|linear_attention)",
    "pallas_kernels": r"pallas_kernels\.(space|tile|selection|rope)",
}
STAGES = ["layout", "plan", "worker", "loads", "mma", "epilogue", "ptx", "sim", "emit"]
SOURCES = [
    str(p.relative_to(ROOT))
    for top in ("jtile", "pallas_kernels")
    for p in sorted((ROOT / top).rglob("*.py"))
]


def imports(source):
    for node in ast.walk(ast.parse((ROOT / source).read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


class LayersTest(parameterized.TestCase):
    @parameterized.parameters(SOURCES)
    def test_a_module_imports_only_from_its_layer_and_those_beneath(self, source):
        allowed = next(rule for folder, rule in ALLOWED.items() if source.startswith(f"{folder}/"))
        for name in imports(source):
            self.assertNotRegex(name, r"jax\._src")
            if re.match(f"jtile|pallas_kernels|flax|{PALLAS}", name):
                self.assertRegex(name, f"^({allowed})")

    @parameterized.parameters(source for source in SOURCES if "/targets/" not in source)
    def test_a_target_is_reached_only_by_its_front_door(self, source):
        for name in imports(source):
            self.assertNotRegex(name, r"targets\.(hopper|grid)\.")

    @parameterized.parameters(s for s in SOURCES if re.search(r"/hopper/\w+/", s))
    def test_a_stage_of_the_hopper_target_imports_no_later_one(self, source):
        stage = STAGES.index(source.split("/")[3])
        for name in imports(source):
            self.assertNotRegex(name, rf"hopper\.({'|'.join([*STAGES[stage + 1 :], 'offline'])})\b")

    def test_no_modules_import_each_other_even_for_their_types(self):
        modules = {s.removesuffix(".py").replace("/", "."): s for s in SOURCES}
        graph = {
            module: {n for name in imports(source) for n in (name, name.rpartition(".")[0])}
            for module, source in modules.items()
        }
        graphlib.TopologicalSorter(graph).prepare()


if __name__ == "__main__":
    absltest.main()
