"""Intel's AMX, whose registers each hold a matrix of up to 16 rows of 64 bytes.

A strip of a panel already lies as its instructions want, in bfloat16 pairs and in bytes alike. A row of the result
depends on no other row, and the registers are given exactly the rows at hand, so nothing is padded.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from tokenseam.runtimes.native.kernels.ir import I8, I64, VOID, WORD, Function, Value
from tokenseam.runtimes.native.kernels.tile import PANEL, Panel, Rows

_HALF = 16
MOST_ROWS = 2 * _HALF
_ROW_BYTES = 64
# Registers 0 to 3 hold the sums as [half of the rows, strip], the next two the inputs, and the last two the weights.
_INPUTS, _WEIGHTS = 4, 6
# Of the 8 words that describe the registers, this one has a byte for the rows of each.
_HEIGHTS_WORD = 6


@dataclass(frozen=True)
class MatrixTile:
    """The sums of up to 32 rows times a panel."""

    f: Function
    halves: int

    def zero(self) -> None:
        for register in range(2 * self.halves):
            self._run("tilezero", register)

    def load(self, sums: Rows) -> None:
        self._move("tileloadd64", sums)

    def store(self, sums: Rows) -> None:
        self._move("tilestored64", sums)

    def add_products(self, instruction: str, x: Rows, weights: Panel) -> None:
        """64 bytes of each row, times the next 64 bytes of each output."""
        for half in range(self.halves):
            self._access("tileloaddt164", _INPUTS + half, x.at(half * _HALF), x.stride)
            for strip in range(2):
                if not half:
                    self._access("tileloadd64", _WEIGHTS + strip, weights.place(strip * PANEL // 2, 4), _ROW_BYTES)
                self._run(instruction, 2 * half + strip, _INPUTS + half, _WEIGHTS + strip)

    def _move(self, instruction: str, sums: Rows) -> None:
        for register in range(2 * self.halves):
            half, strip = divmod(register, 2)
            self._access(instruction, register, sums.at(half * _HALF) + strip * _ROW_BYTES, sums.stride)

    def _access(self, instruction: str, register: int, address: Value, stride: Value | int) -> None:
        f = self.f
        f.intrinsic(f"llvm.x86.{instruction}", VOID, f.constant(I8, register), f.pointer(address), *f.alike(stride))

    def _run(self, instruction: str, *registers: int) -> None:
        self.f.intrinsic(f"llvm.x86.{instruction}", VOID, *(self.f.constant(I8, each) for each in registers))


def matrix_tiles_of(rows: Value) -> Iterator[MatrixTile]:
    """Code for up to 16 rows, and for up to 32."""
    _shape_registers(rows.f, rows)
    for halves in rows.f.switch((rows + (_HALF - 1)) // _HALF, (1, 2)):
        yield MatrixTile(rows.f, halves)


@contextmanager
def borrowed_registers(f: Function) -> Iterator[None]:
    """Give the thread its shapes back afterwards, since llama.cpp sets them only once for each thread."""
    if not f.target.has_amx:
        yield
        return
    shapes = f.pointer(f.stack_memory(8 * WORD))
    f.intrinsic("llvm.x86.sttilecfg", VOID, shapes)
    f.intrinsic("llvm.x86.tilerelease", VOID)
    yield
    f.intrinsic("llvm.x86.ldtilecfg", VOID, shapes)


def _shape_registers(f: Function, rows: Value) -> None:
    """Setting their shapes is far slower than reading them, and they seldom change."""
    upper, lower = f.min(rows, _HALF), f.max(rows - _HALF, 1)
    heights = upper * 0x01_0000_0101 + lower * 0x0100_0101_0000 + (_HALF * 0x0101 << 8 * _WEIGHTS)
    shapes = f.stack_memory(8 * WORD)
    f.intrinsic("llvm.x86.sttilecfg", VOID, f.pointer(shapes))
    with f.when(~f.load(I64, shapes + _HEIGHTS_WORD * WORD).equals(heights)):
        widths = _ROW_BYTES * 0x0001_0001_0001_0001
        f.store(f.vector(I64, [1, 0, widths, widths, 0, 0, 0, 0]), shapes)
        f.store(heights, shapes + _HEIGHTS_WORD * WORD)
        f.intrinsic("llvm.x86.ldtilecfg", VOID, f.pointer(shapes))
