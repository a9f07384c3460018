"""The processor that kernels are compiled for."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Target:
    triple: str
    cpu: str
    features: frozenset[str]
    """By LLVM's names."""
    emulates_dot_products: bool = False
    """Whether plain arithmetic stands in for the dot products of bfloat16 pairs and of bytes, for tests."""

    def has(self, *features: str) -> bool:
        return self.features.issuperset(features)

    @property
    def is_x86(self) -> bool:
        return self.triple.startswith("x86_64")

    @property
    def is_arm(self) -> bool:
        return self.triple.startswith(("aarch64", "arm64"))

    @property
    def lanes(self) -> int:
        """The 32-bit values in a vector register."""
        return 16 if self.has("avx512f", "avx512bw", "avx512vl") else 8 if self.has("avx2") else 4

    @property
    def registers(self) -> int:
        return 32 if self.lanes == 16 or self.is_arm else 16

    @property
    def has_fma(self) -> bool:
        return self.is_arm or self.has("fma")

    @property
    def converts_float16(self) -> bool:
        return self.is_arm or self.has("f16c")

    @property
    def has_bfloat16(self) -> bool:
        return self.emulates_dot_products or self.has("bf16" if self.is_arm else "avx512bf16")

    @property
    def has_amx(self) -> bool:
        return self.lanes == 16 and self.has("amx-tile", "amx-bf16", "amx-int8") and not self.emulates_dot_products
