import ast
from pathlib import Path

import tropbench

LAYERS = [
    "__main__",
    "cli",
    "runner",
    "commands",
    "report",
    "detectors",
    "attacks",
    "topology",
    "models",
    "geometry",
    "data",
]
PACKAGE = Path(tropbench.__file__).parent


def imports():
    """(layer, imported module) for every import, those inside functions too."""
    for path in PACKAGE.rglob("*.py"):
        layer = path.relative_to(PACKAGE).parts[0].removesuffix(".py")
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
                yield from ((layer, prefix + alias.name) for alias in node.names)


def depth(layer):
    return LAYERS.index(layer) if layer in LAYERS else len(LAYERS)


def test_imports_point_down():
    own = [(layer, name) for layer, name in imports() if name.startswith("tropbench.")]
    assert own and not [(layer, name) for layer, name in own if depth(name.split(".")[1]) < depth(layer)]


def test_hydra_stays_in_the_runner_and_torch_out_of_geometry_and_reports():
    users = {(layer, name.split(".")[0]) for layer, name in imports()}
    assert {layer for layer, library in users if library in ("hydra", "omegaconf")} == {"runner"}
    assert not {("geometry", "torch"), ("report", "torch")} & users
