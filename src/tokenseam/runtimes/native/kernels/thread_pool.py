"""Runs a list of stages on many threads. A stage starts when all the units of the one before it are done.

Threads claim units from a counter and wait for units, never for one another. A thread that has lost its core
therefore holds up only what it has claimed, and the caller can run a whole step alone.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from tokenseam.runtimes.native.kernels.amx import borrowed_registers
from tokenseam.runtimes.native.kernels.ir import (
    CACHE_LINE,
    I32,
    I64,
    POINTER,
    VOID,
    WORD,
    Function,
    Module,
    Operand,
    Value,
    Word,
)

# How often a thread looks for work before it sleeps. That takes 50 to 150 µs, which is about what waking it costs.
SPINS = 2000
# One word holds the open stage, its number of units, and how many have been claimed, so that one addition claims.
_FIELD_BITS = 22
_FIELD = 2**_FIELD_BITS - 1
MAX_UNITS = 2**20
MAX_STAGES = 2**19

# Each of these shared words has a cache line to itself. The pool's settings follow them.
CLAIMS, UNFINISHED, SLEEPERS, FINISHED, STOPPING, ENDED, PROGRAM, SETTINGS = (2 * CACHE_LINE * n for n in range(8))


class Settings(NamedTuple):
    threads: Word
    """The address of their records. The first is the caller's."""
    thread_count: Word
    acquire: Word
    release: Word
    """The addresses of Python's functions for its locks, which need no interpreter and exist on every system."""


class Thread(NamedTuple):
    asleep: Word
    lock: Word
    """It is held, and the thread sleeps by asking for it again."""
    pool: Word
    scratch: Word


class Stage(NamedTuple):
    count: Word
    """The address of the step's row count, or of another count that varies from step to step."""
    factor: Word
    """The stage has count × factor units."""
    most: Word
    """The most units that a thread claims at once."""
    calls: Word
    call_count: Word


class Call(NamedTuple):
    kernel: Word
    """A function of (arguments, first unit, end unit, the thread's scratch memory)."""
    arguments: Word
    first: Word
    end: Word
    """The call's share of the stage's units, to be multiplied by the stage's count. Shares may overlap."""


def emit_pool(f: Function) -> None:
    """The caller runs `f(pool, stages, count)`, each other thread runs `serve(thread)`, and `stop(pool)` ends those."""
    module = f.module
    wake = _emit_wake(module)
    open_stage = _emit_open(module, wake)
    work = _emit_work(module, _emit_claim(module, wake, open_stage))

    pool, stages, count, _ = f.arguments
    f.store(stages, pool + PROGRAM)
    f.store(count, pool + PROGRAM + WORD)
    _atomic(f, "xchg", pool + FINISHED, 0)
    f.call(open_stage, pool, 0)
    f.call(work, f.read(Settings, pool + SETTINGS).threads, pool + FINISHED)

    f = Function(module, "serve", 1)
    (thread,) = f.arguments
    pool = f.read(Thread, thread).pool
    f.call(work, thread, pool + STOPPING)
    _atomic(f, "add", pool + ENDED, 1)

    f = Function(module, "stop", 1)
    (pool,) = f.arguments
    _atomic(f, "xchg", pool + STOPPING, 1)
    threads = f.read(Settings, pool + SETTINGS).thread_count
    f.call(wake, pool, threads, threads)


def _emit_wake(module: Module) -> Function:
    """Wake at most `most` sleepers among the first `among` threads."""
    f = Function(module, "wake", 3)
    pool, among, most = f.arguments
    settings, index, woken = f.read(Settings, pool + SETTINGS), f.variable(0), f.variable(0)
    with f.repeat_while(lambda: (index.value < among) & (woken.value < most)):
        thread = settings.threads + index.value * (len(Thread._fields) * WORD)
        with f.when(_peek(f, thread) > 0), f.when(_atomic(f, "xchg", thread, 0) > 0):
            _atomic(f, "sub", pool + SLEEPERS, 1)
            f.call(settings.release, f.read(Thread, thread).lock)
            woken.value += 1
        index.value += 1
    return f


def _emit_open(module: Module, wake: Function) -> Function:
    """Open the first stage from `first` on that has any units, or else end the run."""
    f = Function(module, "open_stage", 2)
    pool, first = f.arguments
    stages, count = f.load(I64, pool + PROGRAM), f.load(I64, pool + PROGRAM + WORD)
    index, units = f.variable(first), f.variable(0)
    with f.repeat_while(lambda: (index.value < count) & units.value.equals(0)):
        stage = f.read(Stage, stages, index.value)
        units.value = f.load(I64, stage.count) * stage.factor
        index.value += 1
    with f.when(units.value > 0):
        _atomic(f, "xchg", pool + UNFINISHED, units.value)
        _atomic(f, "xchg", pool + CLAIMS, ((index.value - 1) << _FIELD_BITS | units.value) << _FIELD_BITS)
    with f.when(units.value.equals(0)):
        _atomic(f, "xchg", pool + FINISHED, 1)
        f.call(wake, pool, 1, 1)
    return f


def _emit_claim(module: Module, wake: Function, open_stage: Function) -> Function:
    """Run units for as long as any are unclaimed."""
    f = Function(module, "claim", 2)
    pool, scratch = f.arguments
    threads = f.read(Settings, pool + SETTINGS).thread_count
    # Until a unit is claimed, the stages may be replaced at any time, so the first claim does not look at them.
    size, done, index = f.variable(1), f.variable(0), f.variable(0)
    with f.repeat_while(lambda: _has_units(f, pool) & (size.value > 0)):
        claims = _atomic(f, "add", pool + CLAIMS, size.value)
        first, units = claims & _FIELD, claims >> _FIELD_BITS & _FIELD
        end = f.min(first + size.value, units)
        size.value = f.constant(I64, 0)
        with f.when(first < units):
            # Each thread that finds more work wakes two others, so that many start in few rounds.
            with f.when((end < units) & (_peek(f, pool + SLEEPERS) > 0)):
                f.call(wake, pool, threads, 2)
            index.value = claims >> 2 * _FIELD_BITS
            stage = f.read(Stage, f.load(I64, pool + PROGRAM), index.value)
            _run_units(f, stage, first, end, scratch)
            done.value += end - first
            # Claims shrink towards the end of a stage, so that all threads finish together.
            left = units - (_peek(f, pool + CLAIMS) & _FIELD)
            size.value = f.max(f.min(f.max(left, 0) // (2 * threads), stage.most), 1)
    with f.when(done.value > 0), f.when(_atomic(f, "sub", pool + UNFINISHED, done.value).equals(done.value)):
        f.call(open_stage, pool, index.value + 1)
    return f


def _run_units(f: Function, stage: Stage, first: Value, end: Value, scratch: Value) -> None:
    count = f.load(I64, stage.count)
    for index in f.range(0, stage.call_count):
        call = f.read(Call, stage.calls, index)
        start = call.first * count
        low, high = f.max(first, start), f.min(end, call.end * count)
        with f.when(low < high):
            f.call(call.kernel, call.arguments, low - start, high - start, scratch)


def _emit_work(module: Module, claim: Function) -> Function:
    """Work, spin and sleep until the word at `leave` is set."""
    f = Function(module, "work", 2)
    address, leave = f.arguments
    thread, spins = f.read(Thread, address), f.variable(0)
    pool = thread.pool
    with (
        _fixed_rounding(f),
        borrowed_registers(f),
        f.repeat_while(lambda: _has_units(f, pool) | _peek(f, leave).equals(0)),
    ):
        with f.when(_has_units(f, pool)):
            f.call(claim, pool, thread.scratch)
            spins.value = f.constant(I64, 0)
        with f.when(spins.value > 0):
            _pause(f)
        spins.value += 1
        with f.when(spins.value > SPINS):
            spins.value = f.constant(I64, 0)
            _atomic(f, "add", pool + SLEEPERS, 1)
            _atomic(f, "xchg", address, 1)
            # News may have come before the mark was set. Whoever clears the mark decides whether the lock is used.
            sleeps = f.variable(1)
            with f.when(_has_units(f, pool) | (_peek(f, leave) > 0)), f.when(_atomic(f, "xchg", address, 0) > 0):
                _atomic(f, "sub", pool + SLEEPERS, 1)
                sleeps.value = f.constant(I64, 0)
            with f.when(sleeps.value > 0):
                f.call(f.read(Settings, pool + SETTINGS).acquire, thread.lock, 1)
    return f


@contextmanager
def _fixed_rounding(f: Function) -> Iterator[None]:
    """Round to the nearest and take subnormal floats as 0, whatever another library has set for this thread."""
    if f.target.is_x86:
        saved, ours = (Value(f, POINTER, f.allocate(I32)) for _ in range(2))
        f.emit(VOID, f"store i32 {0x9FC0}, {ours}")
        f.intrinsic("llvm.x86.sse.stmxcsr", VOID, saved)
        f.intrinsic("llvm.x86.sse.ldmxcsr", VOID, ours)
        yield
        f.intrinsic("llvm.x86.sse.ldmxcsr", VOID, saved)
    elif f.target.is_arm:
        saved = f.intrinsic("llvm.aarch64.get.fpcr", I64)
        f.intrinsic("llvm.aarch64.set.fpcr", VOID, f.constant(I64, 1 << 24))
        yield
        f.intrinsic("llvm.aarch64.set.fpcr", VOID, saved)
    else:
        yield


def _pause(f: Function) -> None:
    if f.target.is_x86:
        f.intrinsic("llvm.x86.sse2.pause", VOID)
    elif f.target.is_arm:
        f.intrinsic("llvm.aarch64.isb", VOID, f.constant(I32, 15))


def _has_units(f: Function, pool: Value) -> Value:
    claims = _peek(f, pool + CLAIMS)
    has_units: Value = (claims >> _FIELD_BITS & _FIELD) > (claims & _FIELD)
    return has_units


def _peek(f: Function, address: Value) -> Value:
    return f.emit(I64, f"load atomic i64, {f.pointer(address)} seq_cst, align {WORD}")


def _atomic(f: Function, operation: str, address: Value, operand: Operand) -> Value:
    """The word as it was before."""
    return f.emit(I64, f"atomicrmw {operation} {f.pointer(address)}, {f.alike(operand)[0]} seq_cst")
