"""The processors that this one can stand in for, so that the tests run their kernels too."""

from dataclasses import replace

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


def target_for(dtype):
    """This processor, with bfloat16 arithmetic emulated if it has none."""
    return TARGETS["emulated dot products"] if dtype == "bfloat16" and not HOST.has_bfloat16 else HOST
