"""The tables in tiers.py name only tests that exist, so that a renamed test cannot change its tier unnoticed."""

import re
from pathlib import Path

import pytest
import tiers

TESTS = Path(__file__).parent
NAMED = [
    (file, name)
    for table in (tiers.NOT_QUICK, tiers.NEED_RAY, tiers.ONLY_WITH_ALL)
    for file, names in table.items()
    for name in names
]


def test_quick_paths_exist():
    assert [name for name in tiers.QUICK if not (TESTS / name).exists()] == []


def test_named_tests_exist():
    assert [(file, name) for file, name in NAMED if f"def {name}" not in (TESTS / file).read_text()] == []


@pytest.mark.parametrize("key", tiers.FEWER_VARIANTS)
def test_reduced_parameters_exist(key):
    file, _, test = key.partition("::")
    signatures = re.findall(rf"def {test}\w*\((.*?)\):", (TESTS / file).read_text(), re.DOTALL)
    assert set(tiers.FEWER_VARIANTS[key]) <= set(re.findall(r"\w+", " ".join(signatures)))
