"""The kernels get the instructions that a processor has, also where LLVM does not list them."""

import pytest
from llvmlite import binding

from tokenseam.runtimes.native.kernels.target import Target
from tokenseam.runtimes.native.processor import host_target, with_arm_features

LINUX, MAC = "aarch64-unknown-linux-gnu", "arm64-apple-darwin24.0.0"


@pytest.mark.parametrize(
    ("triple", "listed", "expected"),
    [
        (LINUX, "fp asimd crc32 cpuid", "neon"),
        (LINUX, "fp asimd atomics asimdrdm asimddp ssbs", "neon dotprod"),
        (LINUX, "fp asimd asimddp sve svebf16 i8mm bf16", "neon dotprod bf16"),
        (MAC, None, "neon dotprod"),
    ],
)
def test_arm_features(tmp_path, triple, listed, expected):
    if listed:
        (tmp_path / "proc").mkdir()
        (tmp_path / "proc/cpuinfo").write_text(f"processor\t: 0\nFeatures\t: {listed}\nCPU part\t: 0xd40\n")
    target = with_arm_features(Target(triple, "generic", frozenset({"crc"})), tmp_path)
    assert target.features == {"crc", *expected.split()}


def test_an_arm_host_gets_them(monkeypatch):
    monkeypatch.setattr(binding, "get_process_triple", lambda: MAC)
    monkeypatch.setattr(binding, "get_host_cpu_features", dict)
    assert host_target.__wrapped__().has("neon", "dotprod")


@pytest.mark.parametrize("is_allowed", [True, False])
def test_amx_is_used_only_where_the_system_allows_it(monkeypatch, caplog, is_allowed):
    listed = dict.fromkeys(["avx512f", "avx512bw", "avx512vl", "amx-tile", "amx-bf16", "amx-int8"], True)
    monkeypatch.setattr(binding, "get_host_cpu_features", lambda: listed)
    monkeypatch.setattr("tokenseam.runtimes.native.processor._may_use_amx", lambda: is_allowed)
    assert host_target.__wrapped__().has_amx == is_allowed
    assert ("does not let this process use AMX" in caplog.text) != is_allowed
