"""Files from llama.cpp's own converter. LLAMA_CPP_SOURCE names a checkout of llama.cpp."""

import os
import subprocess
import sys

import llama_cpp_converter
import numpy as np
import pytest
from architectures import MODELS, assert_close, expected_logits
from gguf import GGUFReader
from gguf_cases import CASES, native_logits, save
from gguf_models import write_gguf_model

SOURCE = os.environ.get("LLAMA_CPP_SOURCE")
NAMES = ["smollm3", "olmo3", "granite", "ministral3", *(case for case in CASES if CASES[case][0] not in MODELS)]

pytestmark = pytest.mark.skipif(not SOURCE, reason="LLAMA_CPP_SOURCE names no checkout of llama.cpp")


@pytest.fixture(scope="module")
def converted(tmp_path_factory):
    """Each case's folder, and its logits."""
    folders = {case: tmp_path_factory.mktemp("converted") for case in NAMES}
    logits = {case: expected_logits(save(folder, case)) for case, folder in folders.items()}
    subprocess.run([sys.executable, llama_cpp_converter.__file__, SOURCE, *folders.values()], check=True)
    return {case: (folders[case], logits[case]) for case in NAMES}


@pytest.mark.parametrize("case", NAMES)
def test_logits_equal_transformers(converted, case):
    folder, expected = converted[case]
    assert_close(native_logits(folder / "converted.gguf"), expected)


@pytest.mark.parametrize("case", NAMES)
def test_the_other_tests_write_the_same_tensors(converted, tmp_path, case):
    folder, _ = converted[case]
    files = write_gguf_model(folder, tmp_path / "model.gguf"), folder / "converted.gguf"
    ours, theirs = ({each.name: each.data for each in GGUFReader(file).tensors} for file in files)
    assert {name: each.shape for name, each in ours.items()} == {name: each.shape for name, each in theirs.items()}
    assert [name for name in ours if not np.allclose(ours[name], theirs[name], 1e-6, 0)] == []
