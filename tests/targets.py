"""The processors that this one can stand in for, so that the tests run their kernels too."""

from dataclasses import replace

from tokenseam.runtimes.native.kernels.target import Target
from tokenseam.runtimes.native.processor import host_target

HOST = host_target()
_AVX2 = {"sse2", "ssse3", "avx", "avx2", "fma", "f16c"}
_FEATURES = {
    "avx512": _AVX2 | {"avx512f", "avx512bw", "avx512vl"},
    "avx2 with vnni": _AVX2 | {"avxvnni"},
    "avx2": _AVX2,
    "ssse3": {"sse2", "ssse3"},
    "sse2": {"sse2"},
    "neon": {"neon"},
}
TARGETS = {"host": HOST, "emulated dot products": replace(HOST, emulates_dot_products=True)} | {
    name: replace(HOST, features=frozenset(features)) for name, features in _FEATURES.items() if HOST.has(*features)
}

if HOST.has_amx:
    TARGETS["host without amx"] = replace(HOST, features=HOST.features - {"amx-tile", "amx-bf16", "amx-int8"})


class WideVectors(Target):
    """The tiles and strips of AVX-512, in instructions that AVX2 has."""

    lanes = 16


if "avx2" in TARGETS and "avx512" not in TARGETS:
    TARGETS["shapes of avx512"] = WideVectors(HOST.triple, HOST.cpu, frozenset(_AVX2 - {"ssse3"}))


def target_for(dtype):
    """This processor, with bfloat16 arithmetic emulated if it has none."""
    return TARGETS["emulated dot products"] if dtype == "bfloat16" and not HOST.has_bfloat16 else HOST
