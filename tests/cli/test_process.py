"""What only a real process shows: imports, signals, pipes and terminals."""

import os
import select
import signal
import subprocess
import sys
from contextlib import contextmanager
from subprocess import PIPE

import pytest

pty = pytest.importorskip("pty", reason="needs POSIX signals and terminals")

ENDLESS = ["--allowed-token-ids", str(ord("a"))]


@contextmanager
def started(*arguments, python=(), **streams):
    # A test run in the background of a shell would hand down its ignored SIGINT.
    inherited = signal.signal(signal.SIGINT, signal.default_int_handler)
    streams = {"stdin": subprocess.DEVNULL, "stdout": PIPE, "stderr": PIPE} | streams
    with subprocess.Popen([sys.executable, *python, "-m", "tokenseam", *map(str, arguments)], **streams) as process:
        signal.signal(signal.SIGINT, inherited)
        try:
            yield process
        finally:
            process.kill()


def read_until(descriptor, wanted):
    seen = b""
    while wanted not in seen:
        assert select.select([descriptor], [], [], 120)[0], f"no {wanted} after {seen}"
        more = os.read(descriptor, 4096)
        assert more, f"no {wanted} in {seen}"
        seen += more
    return seen


def test_help_imports_nothing_heavy():
    with started("generate", "--help", python=["-X", "importtime"]) as process:
        out, err = process.communicate()
    imported = {line.rpartition("|")[2].strip() for line in err.decode().splitlines()}
    assert (process.returncode, b"Usage" in out, "typer" in imported) == (0, True, True)
    assert not imported & {
        "numpy",
        "llvmlite",
        "openvino",
        "tokenizers",
        "huggingface_hub",
        "lm_eval",
        "fastapi",
        "jinja2",
    }


def test_generate_imports_nothing_of_the_other_commands(byte_model):
    with started("generate", byte_model, "a", "--max-tokens", 1, python=["-X", "importtime"]) as process:
        imported = {line.rpartition("|")[2].strip() for line in process.communicate()[1].decode().splitlines()}
    assert (process.returncode, "tokenseam.llm" in imported) == (0, True)
    assert not imported & {"tokenseam.server", "tokenseam.evaluation", "tokenseam.audit", "fastapi", "huggingface_hub"}


def test_ctrl_c_during_the_first_imports_ends_the_process_quietly(tmp_path):
    (tmp_path / "typer.py").write_text("import signal\nsignal.raise_signal(signal.SIGINT)")
    with started("--help", cwd=tmp_path) as process:
        assert (process.communicate(), process.returncode) == ((b"", b""), 130)


def test_text_streams_and_ctrl_c_ends_it_quietly(byte_model):
    with started("generate", byte_model, "a", *ENDLESS) as process:
        read_until(process.stdout.fileno(), b"aa")
        process.send_signal(signal.SIGINT)
        assert (process.communicate()[1], process.returncode) == (b"", 130)


def test_a_closed_pipe_ends_the_run_quietly(byte_model):
    with started("generate", byte_model, "a", *ENDLESS) as process:
        read_until(process.stdout.fileno(), b"a")
        process.stdout.close()
        assert (process.stderr.read(), process.wait()) == (b"", 1)


def test_output_is_utf8_in_any_locale(byte_model):
    ascii_only = os.environ | {"PYTHONIOENCODING": "ascii"}
    with started("generate", byte_model, "a", "--choice", "猫", env=ascii_only) as process:
        assert process.communicate() == ("猫\n".encode(), b"")


def test_at_a_terminal_ctrl_c_stops_a_reply_and_the_chat_goes_on(byte_model):
    ours, theirs = pty.openpty()
    streams = dict.fromkeys(["stdin", "stdout", "stderr"], theirs)
    with started("chat", byte_model, "--allowed-token-ids", ord("\r"), **streams) as process:
        os.close(theirs)
        for _ in range(2):
            read_until(ours, b"> ")
            os.write(ours, b"hi\n")
            read_until(ours, b"\\x0d\\x0d")
            process.send_signal(signal.SIGINT)
        read_until(ours, b"> ")
        os.write(ours, b"\x04")
        assert process.wait(120) == 0
    os.close(ours)
