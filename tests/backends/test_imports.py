"""What the package imports, and in which direction."""

import ast
import graphlib
import importlib.util
import subprocess
import sys
from pathlib import Path

import whiten

ROOT = Path(whiten.__file__).parent
MODULES = {
    ".".join(file.relative_to(ROOT.parent).with_suffix("").parts).removesuffix(".__init__"): file
    for file in ROOT.rglob("*.py")
}


def imported_by(module):
    """The package's own modules, even those that are imported only inside a function."""
    file = MODULES[module]
    package = module if file.name == "__init__.py" else module.rpartition(".")[0]
    for node in ast.walk(ast.parse(file.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            source = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            for alias in node.names:
                yield f"{source}.{alias.name}" if f"{source}.{alias.name}" in MODULES else source


def test_there_is_no_import_circle():
    graph = {module: set(imported_by(module)) & MODULES.keys() for module in MODULES}
    assert "whiten._core.route" in graph["whiten.functional"]
    graphlib.TopologicalSorter(graph).prepare()


def test_eager_use_on_a_cpu_needs_neither_the_compiler_nor_triton_nor_a_warning(tmp_path):
    script = """
import sys, warnings
sys.modules["triton"] = None
import torch, whiten
warnings.simplefilter("error")
for kind in (whiten.IterNorm, whiten.SWBN, whiten.ZCANorm, whiten.CholeskyNorm):
    layer = kind()
    for training in (True, False):
        layer.train(training)(torch.randn(9, 4)).sum().backward()
print([name for name in sys.modules if name.startswith(("torch._dynamo", "triton.", "whiten._C"))][:3])
"""
    result = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True)
    assert result.stdout.strip() == "[]", result.stderr
