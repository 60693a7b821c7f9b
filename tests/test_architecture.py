import ast
import subprocess
import sys
from pathlib import Path

import tropbench

LAYERS = [
    "__main__",
    "cli",
    "runner",
    "commands",
    "report",
    "detectors",
    "training",
    "certify",
    "attacks",
    "topology",
    "execution",
    "threat",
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


def test_every_package_has_its_place_among_the_layers():
    assert {path.parent.name for path in PACKAGE.glob("*/__init__.py")} <= set(LAYERS)


def test_hydra_stays_in_the_runner_and_mocks_in_the_tests():
    users = {(layer, name.split(".")[0]) for layer, name in imports()}
    assert {layer for layer, library in users if library in ("hydra", "omegaconf")} == {"runner"}
    assert "unittest" not in {library for _, library in users}


def test_geometry_reports_and_the_runner_load_no_torch():
    files = [path for layer in ("geometry", "report", "runner") for path in (PACKAGE / layer).glob("[a-z]*.py")]
    modules = ", ".join(f"tropbench.{path.parent.name}.{path.stem}" for path in files)
    loaded = subprocess.check_output([sys.executable, "-c", f"import sys, {modules}; print(*sys.modules)"], text=True)
    assert "tropbench.report.detection_figures" in loaded.split() and "torch" not in loaded.split()
