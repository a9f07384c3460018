"""Writes LLVM IR from Python: operators on a `Value` add instructions, and `for` and `with` add loops and branches.

A loop's body runs once in Python, while it is being written. An address is a 64-bit integer.
"""

from __future__ import annotations

import struct
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import count
from typing import Any, TypeAlias, TypeVar, cast

from tokenseam.runtimes.native.kernels.target import Target

WORD = 8
CACHE_LINE = 64
_FLOATS = {"float": "f32", "half": "f16", "bfloat": "bf16"}

Word: TypeAlias = Any
"""A field of a record that Python writes and a kernel reads: an integer on one side, and a `Value` on the other."""
Record = TypeVar("Record", bound=tuple[Any, ...])


@dataclass(frozen=True)
class Type:
    scalar: str
    bits: int
    lanes: int = 0
    """0 for a scalar."""

    def __str__(self) -> str:
        return f"<{self.lanes} x {self.scalar}>" if self.lanes else self.scalar

    def __mul__(self, lanes: int) -> Type:
        return Type(self.scalar, self.bits, lanes)

    @property
    def size(self) -> int:
        """In bytes."""
        return max(self.lanes, 1) * self.bits // 8

    @property
    def is_float(self) -> bool:
        return self.scalar in _FLOATS

    @property
    def suffix(self) -> str:
        """As in the names of intrinsics."""
        return (f"v{self.lanes}" if self.lanes else "") + _FLOATS.get(self.scalar, self.scalar)


BOOL, I8, I16, I32, I64 = (Type(f"i{bits}", bits) for bits in (1, 8, 16, 32, 64))
F32, F16, BF16 = Type("float", 32), Type("half", 16), Type("bfloat", 16)
VOID, POINTER = Type("void", 0), Type("ptr", 64)


def _operator(on_integers: str, on_floats: str = "", swapped: bool = False) -> Callable[[Value, Operand], Value]:
    def apply(self: Value, other: Operand) -> Value:
        left, right = self.f.alike(*((other, self) if swapped else (self, other)))
        name = on_floats if left.type.is_float else on_integers
        return self.f.emit(BOOL * left.type.lanes if "cmp" in name else left.type, f"{name} {left}, {right.name}")

    return apply


@dataclass(frozen=True, eq=False)
class Value:
    """Integers compare as signed. `//`, `%` and `>>` take them as unsigned. A comparison with NaN is false."""

    f: Function
    type: Type
    name: str

    __add__, __radd__ = _operator("add", "fadd"), _operator("add", "fadd", swapped=True)
    __sub__, __rsub__ = _operator("sub", "fsub"), _operator("sub", "fsub", swapped=True)
    __mul__, __rmul__ = _operator("mul", "fmul"), _operator("mul", "fmul", swapped=True)
    __truediv__, __rtruediv__ = _operator("", "fdiv"), _operator("", "fdiv", swapped=True)
    __floordiv__, __mod__ = _operator("udiv"), _operator("urem")
    __and__, __or__, __xor__ = _operator("and"), _operator("or"), _operator("xor")
    __lshift__, __rlshift__, __rshift__ = _operator("shl"), _operator("shl", swapped=True), _operator("lshr")
    __lt__, __le__ = _operator("icmp slt", "fcmp olt"), _operator("icmp sle", "fcmp ole")
    __gt__, __ge__ = _operator("icmp sgt", "fcmp ogt"), _operator("icmp sge", "fcmp oge")
    equals, below_unsigned = _operator("icmp eq", "fcmp oeq"), _operator("icmp ult")

    def __str__(self) -> str:
        return f"{self.type} {self.name}"

    def __bool__(self) -> bool:
        raise TypeError("a kernel's value is not known while the kernel is written: use `when` or `select`")

    def __invert__(self) -> Value:
        return self ^ -1

    def __abs__(self) -> Value:
        return self.f.intrinsic(f"llvm.fabs.{self.type.suffix}", self.type, self)

    def to(self, scalar: Type, signed: bool = True) -> Value:
        """The same numbers in another type. Nothing here turns floats into integers."""
        if scalar.is_float:
            how = "sitofp" if not self.type.is_float else "fpext" if scalar.bits > self.type.bits else "fptrunc"
        else:
            how = "trunc" if scalar.bits < self.type.bits else "sext" if signed else "zext"
        return self.f.emit(scalar * self.type.lanes, f"{how} {self} to {scalar * self.type.lanes}")

    def bits_as(self, scalar: Type) -> Value:
        """The same bits, as one value of the type or as a vector of as many as they make."""
        lanes = max(self.type.lanes, 1) * self.type.bits // scalar.bits
        kind = scalar * (lanes if lanes > 1 else 0)
        return self.f.emit(kind, f"bitcast {self} to {kind}")

    def splat(self, lanes: int) -> Value:
        one = self.f.emit(self.type * 1, f"insertelement {self.type * 1} poison, {self}, i32 0")
        return one.shuffle([0] * lanes)

    def shuffle(self, indices: Iterable[int], other: Value | None = None) -> Value:
        """The lanes at these indices, where those of `other` follow this vector's."""
        mask = self.f.vector(I32, indices)
        second = self if other is None else other
        return self.f.emit(self.type * mask.type.lanes, f"shufflevector {self}, {second}, {mask}")

    def lane(self, index: int) -> Value:
        return self.f.emit(self.type * 0, f"extractelement {self}, i32 {index}")


Operand: TypeAlias = Value | int | float


class Variable:
    """A value that a loop or a branch may replace."""

    def __init__(self, first: Value) -> None:
        self._f, self._type = first.f, first.type
        self._slot = first.f.allocate(first.type)
        self.value = first

    @property
    def value(self) -> Value:
        return self._f.emit(self._type, f"load {self._type}, ptr {self._slot}")

    @value.setter
    def value(self, new: Value) -> None:
        self._f.emit(VOID, f"store {new}, ptr {self._slot}")


class Module:
    def __init__(self, target: Target) -> None:
        self.target = target
        self.declarations: dict[str, str] = {}
        self.functions: list[Function] = []

    def __str__(self) -> str:
        return "\n".join([*self.declarations.values(), *map(str, self.functions)])


class Function:
    """It takes 64-bit integers, and returns nothing."""

    def __init__(self, module: Module, name: str, argument_count: int) -> None:
        self.module, self.target, self.name = module, module.target, name
        self.arguments = [Value(self, I64, f"%a{index}") for index in range(argument_count)]
        self._numbers = count()
        self._slots: list[str] = []
        self._lines: list[str] = []
        module.functions.append(self)

    def __str__(self) -> str:
        attributes = f'nounwind noinline "no-builtins" "tune-cpu"="{self.target.cpu}"'
        head = f"define void @{self.name}({', '.join(map(str, self.arguments))}) {attributes} {{"
        return "\n".join([head, *self._slots, *self._lines, "ret void", "}"])

    def emit(self, kind: Type, instruction: str) -> Value:
        name = f"%v{next(self._numbers)}"
        self._lines.append(instruction if kind == VOID else f"{name} = {instruction}")
        return Value(self, kind, name)

    def allocate(self, kind: Type, alignment: int = 0) -> str:
        name = f"%v{next(self._numbers)}"
        self._slots.append(f"{name} = alloca {kind}" + f", align {alignment}" * bool(alignment))
        return name

    def stack_memory(self, size: int) -> Value:
        """The address of so many bytes, at the start of a cache line."""
        return self.emit(I64, f"ptrtoint ptr {self.allocate(I8 * size, CACHE_LINE)} to i64")

    def constant(self, kind: Type, number: float) -> Value:
        text = _literal(kind, number)
        return Value(self, kind, f"splat ({kind.scalar} {text})" if kind.lanes else text)

    def vector(self, scalar: Type, numbers: Iterable[float]) -> Value:
        items = [f"{scalar} {_literal(scalar, number)}" for number in numbers]
        return Value(self, scalar * len(items), f"<{', '.join(items)}>")

    def alike(self, *operands: Operand) -> list[Value]:
        """The operands in one type: numbers become constants, and scalars beside a vector are repeated."""
        types = [each.type for each in operands if isinstance(each, Value)]
        kind = max(types, key=lambda each: each.lanes, default=I64)
        values = [each if isinstance(each, Value) else self.constant(kind, each) for each in operands]
        return [each if each.type.lanes == kind.lanes else each.splat(kind.lanes) for each in values]

    def variable(self, first: Operand) -> Variable:
        return Variable(*self.alike(first))

    def select(self, condition: Value, if_true: Operand, if_false: Operand) -> Value:
        first, second = self.alike(if_true, if_false)
        return self.emit(first.type, f"select {condition}, {first}, {second}")

    def min(self, x: Operand, y: Operand) -> Value:
        """`y` if either is NaN, on every processor."""
        x, y = self.alike(x, y)
        return self.select(x < y, x, y)

    def max(self, x: Operand, y: Operand) -> Value:
        """`y` if either is NaN, on every processor."""
        x, y = self.alike(x, y)
        return self.select(x > y, x, y)

    def fma(self, x: Operand, y: Operand, addend: Operand) -> Value:
        x, y, addend = self.alike(x, y, addend)
        if not self.target.has_fma:
            return x * y + addend
        return self.intrinsic(f"llvm.fma.{x.type.suffix}", x.type, x, y, addend)

    def intrinsic(self, name: str, result: Type, *arguments: Value) -> Value:
        self.module.declarations[name] = f"declare {result} @{name}({', '.join(str(each.type) for each in arguments)})"
        return self.emit(result, f"call {result} @{name}({', '.join(map(str, arguments))})")

    def call(self, callee: Function | Value, *arguments: Operand) -> None:
        """Call a function of this module, or the one at an address."""
        name = f"@{callee.name}" if isinstance(callee, Function) else self.pointer(callee).name
        self.emit(VOID, f"call void {name}({', '.join(str(self.alike(each)[0]) for each in arguments)})")

    def pointer(self, address: Value) -> Value:
        return self.emit(POINTER, f"inttoptr {address} to ptr")

    def opaque(self, value: Value) -> Value:
        """The same in a register of its own, which LLVM can neither split into parts nor see to be the same.

        It takes an address, or on x86 a vector.
        """
        register = "v" if value.type.lanes else "r"
        return self.emit(value.type, f'call {value.type} asm "", "={register},0,i"({value}, i64 {next(self._numbers)})')

    def load(self, kind: Type, address: Value) -> Value:
        return self.emit(kind, f"load {kind}, {self.pointer(address)}, align 1")

    def store(self, value: Value, address: Value) -> None:
        self.emit(VOID, f"store {value}, {self.pointer(address)}, align 1")

    def read(self, record: type[Record], address: Value, index: Operand = 0) -> Record:
        """One of an array of named tuples, all of whose fields are words."""
        kind: Any = record
        fields = len(kind._fields)
        start = address + index * (fields * WORD)
        return cast(Record, kind(*(self.load(I64, start + field * WORD) for field in range(fields))))

    def write(self, record: tuple[Value, ...], address: Value, index: Operand) -> None:
        for field, value in enumerate(record):
            self.store(value, address + (index * len(record) + field) * WORD)

    def prefetch(self, address: Value, level: int) -> None:
        """Ask for a line in that level of the processor's cache. No address can make this fault."""
        options = (self.constant(I32, number) for number in (0, 4 - level, 1))
        self.intrinsic("llvm.prefetch.p0", VOID, self.pointer(address), *options)

    @contextmanager
    def when(self, condition: Value) -> Iterator[None]:
        body, after = self._labels(2)
        self._lines += [f"br {condition}, label %{body}, label %{after}", f"{body}:"]
        yield
        self._lines += [f"br label %{after}", f"{after}:"]

    @contextmanager
    def repeat_while(self, condition: Callable[[], Value]) -> Iterator[None]:
        test, body, after = self._labels(3)
        self._lines += [f"br label %{test}", f"{test}:"]
        holds = condition()
        self._lines += [f"br {holds}, label %{body}, label %{after}", f"{body}:"]
        yield
        self._lines += [f"br label %{test}", f"{after}:"]

    def range(self, start: Operand, end: Operand, step: Operand = 1) -> Iterator[Value]:
        index = self.variable(start)
        with self.repeat_while(lambda: index.value < end):
            current = index.value
            yield current
            index.value = current + step

    def switch(self, value: Value, cases: Sequence[int]) -> Iterator[int]:
        """The body is written once for each case, and the one that equals the value runs."""
        after, *labels = self._labels(len(cases) + 1)
        table = " ".join(f"{value.type} {case}, label %{label}" for case, label in zip(cases, labels, strict=True))
        self._lines.append(f"switch {value}, label %{after} [{table}]")
        for case, label in zip(cases, labels, strict=True):
            self._lines.append(f"{label}:")
            yield case
            self._lines.append(f"br label %{after}")
        self._lines.append(f"{after}:")

    def _labels(self, number: int) -> list[str]:
        return [f"b{next(self._numbers)}" for _ in range(number)]


def float_word(number: float) -> int:
    """A float32 as a record's word, which `word_float` reads."""
    return int.from_bytes(struct.pack("<f", number), "little")


def word_float(word: Value) -> Value:
    return word.to(I32).bits_as(F32)


def _literal(kind: Type, number: float) -> str:
    if not kind.is_float:
        return str(int(number))
    # LLVM spells a float as the bits of the double that equals it.
    return "0x" + struct.pack(">d", *struct.unpack("f", struct.pack("f", number))).hex()
