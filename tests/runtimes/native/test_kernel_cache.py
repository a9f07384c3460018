"""Kernels are compiled once, and no state of the cache folder is an error."""

import os
import subprocess
import sys
from dataclasses import replace

import pytest
from byte_model import write_byte_model
from targets import HOST

from tokenseam.checkpoint.cache import cache_folder
from tokenseam.runtimes.native import compiler
from tokenseam.runtimes.native.kernels import rows

NOTICE = "Compiling kernels"
KERNELS = [compiler.Kernel(rows.elementwise, (name,)) for name in ("add", "multiply")]


@pytest.fixture
def start(tmp_path, monkeypatch, caplog):
    """Loads two kernels as a new process would, and answers how often it said that it compiles."""
    monkeypatch.setenv("TOKENSEAM_CACHE", str(tmp_path / "cache"))
    caplog.set_level("INFO")

    def start(target=HOST):
        monkeypatch.setattr(compiler, "_loaded", {})
        caplog.clear()
        assert all(map(compiler.Compiler(target).address, KERNELS))
        return caplog.text.count(NOTICE)

    return start


def kept(folder):
    return sorted(path for path in folder.rglob("*") if path.is_file())


def test_each_processor_and_version_compiles_once(start, monkeypatch):
    assert [start(), start()] == [1, 0]
    assert start(replace(HOST, features=HOST.features ^ {"aes"})) == 1
    assert start() == 0
    monkeypatch.setattr(compiler, "_version", lambda: "another")
    assert start() == 1


@pytest.mark.parametrize(
    "damage",
    [
        lambda own, other: b"",
        lambda own, other: own[:-9],
        lambda own, other: own[:99] + b"?" + own[100:],
        lambda own, other: other,
    ],
)
def test_a_damaged_file_is_made_again(start, tmp_path, damage):
    start()
    first, second = kept(tmp_path)
    first.write_bytes(damage(first.read_bytes(), second.read_bytes()))
    assert [start(), start()] == [1, 0]


def test_a_folder_that_cannot_be_written_costs_a_warning(start, tmp_path, caplog):
    (tmp_path / "cache").write_text("A file in its place stops even root.")
    assert [start(), start()] == [1, 1]
    assert caplog.text.count("Cannot keep kernels") == 1


def test_a_user_with_no_home_has_a_cache_folder(monkeypatch):
    for name in ("TOKENSEAM_CACHE", "XDG_CACHE_HOME", "HOME"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr("pwd.getpwuid", {}.__getitem__)
    assert cache_folder().as_posix() == "/.cache/tokenseam"


def test_processes_that_start_together_all_run(tmp_path):
    folder, cache = write_byte_model(tmp_path / "model"), tmp_path / "cache"
    command = [sys.executable, "-m", "tokenseam", "generate", folder, "Hi", "--backend", "native", "--temperature", "0"]
    options = {
        "env": os.environ | {"TOKENSEAM_CACHE": str(cache)},
        "stdout": subprocess.PIPE,
        "stderr": subprocess.PIPE,
    }
    together = [subprocess.Popen([*command, "--max-tokens", "9"], **options) for _ in range(3)]
    said = [process.communicate() for process in together]
    later = subprocess.run([*command, "--max-tokens", "9"], check=True, **options)
    assert [process.returncode for process in together] == [0] * 3
    assert {out for out, _ in said} == {later.stdout}
    assert any(NOTICE.encode() in errors for _, errors in said)
    assert NOTICE.encode() not in later.stderr
    assert not any(path.suffix for path in kept(cache))
