"""The dependency rules in docs/architecture.md."""

import ast
import re
from pathlib import Path

import pytest

import pymode

# A subpackage or module may import only from those listed before it.
LAYERS = """control kernel_control arrays runtime matrix kernels solver options dependence
datasets formula terms distribution noise data estimation inference multimodal io plots
results api markov sklearn __init__""".split()  # noqa: SIM905


@pytest.mark.parametrize(
    ("package", "pattern"),
    [
        (
            "terms",
            r"isinstance\(.*(LinearTerm|Smooth)\b|\.kind (==|!=|in) \(?.(kernel|linear|spline)",
        ),
        ("solver", r"isinstance\(.*(Ridge|Lasso|Norm|L1|L2)\b|\.penalty (==|!=|in) |penalty\.name"),
    ],
)
def test_term_and_penalty_types_are_inspected_only_in_defining_package(package, pattern):
    for path in Path(pymode.__file__).parent.rglob("*.py"):
        assert path.parent.name == package or not re.search(pattern, path.read_text("utf-8")), path


@pytest.mark.slow
def test_imports_follow_layer_order():
    root = Path(pymode.__file__).parent
    for path in root.rglob("*.py"):
        layer_index = LAYERS.index(path.relative_to(root).with_suffix("").parts[0])
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.ImportFrom) and node.module.startswith("pymode."):
                assert LAYERS.index(node.module.split(".")[1]) <= layer_index, (path, node.module)
