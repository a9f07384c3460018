"""Rules for the source as a whole."""

import ast
import re
from collections import defaultdict
from pathlib import Path

import pytest

PACKAGE = Path(__file__).parents[1] / "src" / "tokenseam"
SOURCES = {path.relative_to(PACKAGE).as_posix(): path.read_text() for path in sorted(PACKAGE.rglob("*.py"))}
# One class of each of these names is in runtimes/.


def modules_with(pattern):
    return [name for name, source in SOURCES.items() if re.search(pattern, source)]


def test_no_two_classes_share_a_name():
    homes = defaultdict(list)
    for name, source in SOURCES.items():
        for node in ast.walk(ast.parse(source)):
            if isinstance(node, ast.ClassDef):
                homes[node.name].append(name)
    assert homes["LLM"] == ["llm.py"]
    shared = {name: modules for name, modules in homes.items() if len(modules) > 1}
    assert shared == {}


@pytest.mark.parametrize("pattern", [r"\bunittest\b", r"logging\.disable\("])
def test_the_product_neither_mocks_nor_silences_all_logging(pattern):
    assert modules_with(pattern) == []


def test_only_one_module_writes_to_the_environment():
    writes = r"environ\[[^\]]*\] *=[^=]|environ\.(setdefault|update|pop)|\bputenv"
    assert modules_with(writes) == ["patching.py"]


@pytest.mark.parametrize(
    ("library", "module"),
    [("lm_eval", "evaluation/suites/lm_eval_internals.py"), ("ray", "evaluation/execution/ray_workers.py")],
)
def test_private_parts_of_a_library_are_used_from_one_module(library, module):
    assert modules_with(rf"\b{library}(\.\w+)*(\._|\s+import _)") == [module]
