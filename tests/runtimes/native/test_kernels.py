"""Each kernel against plain NumPy, at awkward sizes, for every processor that this one can stand in for.

It needs neither torch nor a model, so it also runs under an emulator.
"""

import math
from ctypes import CFUNCTYPE, c_int64
from itertools import pairwise

import numpy as np
import pytest
from kernel_bench import Bench, normal
from targets import HOST, TARGETS

from tokenseam.checkpoint.weights import as_bfloat16, as_float32
from tokenseam.runtimes.native.compiler import Kernel, optimized_module, target_machine
from tokenseam.runtimes.native.kernels import linear
from tokenseam.runtimes.native.kernels.blocks import BlockWeights
from tokenseam.runtimes.native.kernels.floats import (
    BFLOAT16_PAIRS,
    FLOAT32,
    FloatWeights,
    MatrixPairs,
    bfloat16_products,
)
from tokenseam.runtimes.native.kernels.integers import INT8
from tokenseam.runtimes.native.kernels.ir import I64, VOID
from tokenseam.runtimes.native.kernels.rows import ELEMENTWISE as OUR_FUNCTIONS
from tokenseam.runtimes.native.kernels.target import Target
from tokenseam.runtimes.native.matrices import Packer
from tokenseam.runtimes.native.memory import address
from tokenseam.runtimes.native.paged_attention import Extension, Heads, PagedAttention
from tokenseam.runtimes.native.tensors import Batch, Product

STORED = {"bfloat16": as_bfloat16, "float16": lambda x: x.astype(np.float16), "float32": lambda x: x}
CACHES = ["float32", "float16", "bfloat16"]


@pytest.fixture(scope="module", params=TARGETS)
def bench(request):
    return Bench(TARGETS[request.param])


def rounded(x, name):
    return as_float32(STORED[name](np.ascontiguousarray(x, np.float32))).astype(float)


# Every height of tile, both sides of the point where weights are widened, and two blocks of rows.
SIZES = [(rows, 33, 37) for rows in range(1, 14)] + [(1, 1, 1), (24, 129, 31), (25, 300, 290), (259, 70, 65)]
# Both sides of each half of a tile on AMX, and more than one of its blocks of inputs.
SIZES += [(rows, 500, 37) for rows in (16, 17, 32, 33, 49)]


@pytest.mark.parametrize(("dtype", "stored"), [*(("float32", name) for name in STORED), ("bfloat16", "float32")])
def test_float_products(bench, dtype, stored):
    for rows, width, outputs in SIZES:
        x, weights, bias = normal(rows, width), STORED[stored](normal(outputs, width, seed=1)), normal(outputs)
        ours = bench.multiply(dtype, x, weights, bias)
        assert ours == pytest.approx(rounded(x, dtype) @ rounded(as_float32(weights), dtype).T + bias, abs=1e-4)
        assert (bench.multiply(dtype, x[-1:], weights, bias) == ours[-1:]).all()


def hadamard():
    return np.array([[(-1) ** (row & column).bit_count() for column in range(64)] for row in range(64)], float)


def on_levels(groups, scales):
    """The rounded rows, and how far each value may be off: one on the edge between two levels may go either way."""
    levels = groups / scales
    is_tie = np.abs(levels % 1 - 0.5) < 5e-5
    return ((each * scales).reshape(len(groups), -1) for each in (np.rint(levels), is_tie))


def int8_product(x, weights):
    """The product, and how far ties may move each of its values."""
    x, weights = (np.pad(each, [(0, 0), (0, -each.shape[1] % 64)]).astype(float) for each in (x, weights))
    x, weights = (each.reshape(len(each), -1, 64) @ hadamard() for each in (x, weights))
    # Inputs 0, 1, 4 and 5 of each eight meet in 16 bits, and so do the other four.
    fours = x.reshape(*x.shape[:2], 8, 2, 2, 2)
    x_scales = np.maximum(*(side.clip(0).sum((3, 5)).max((2, 3)) for side in (fours, -fours)))[..., None] / 126
    exact = (np.abs(weights).max(2, keepdims=True) / 127).astype(np.float32)
    w_scales = ((exact.view(np.uint32) + 0xFFFF) & 0xFFFF0000).view(np.float32)
    (x, x_doubt), (weights, w_doubt) = on_levels(x, x_scales), on_levels(weights, w_scales)
    return x @ weights.T / 64, (x_doubt @ (np.abs(weights) + w_doubt).T + np.abs(x) @ w_doubt.T) / 64


def test_int8_products(bench):
    for rows, width, outputs in SIZES:
        x, weights = normal(rows, width), normal(outputs, width, seed=1)
        ours, (expected, doubt) = bench.multiply("int8", x, weights), int8_product(x, weights)
        assert (np.abs(ours - expected) < 1e-4 + doubt).all()
        # A group that holds one value is all ties, since 126 is shared by four equal levels.
        assert width % 64 == 1 or (doubt == 0).mean() > 0.8
        assert np.abs(ours - x @ weights.T).max() < 0.1 * math.sqrt(width)
        assert (bench.multiply("int8", x[-1:], weights) == ours[-1:]).all()


def test_int8_sums_do_not_overflow_at_the_largest_levels(bench):
    signs = np.random.default_rng(0).choice([-1, 0, 1], (40, 64))
    signs[:2] = [[1], [-1]]
    weights = (signs[:2] @ hadamard()).astype(np.float32)
    # Four levels of the first sizes round to a sum of 127. Equal sizes are ties, which may reach 128.
    for sizes in (np.tile([31.6, 31.6, 31.6, 31.6, 31.6, 31.2, 31.6, 31.2], 8) / 32, 1):
        x = (signs * sizes @ hadamard()).astype(np.float32)
        expected, doubt = int8_product(x, weights)
        assert (np.abs(bench.multiply("int8", x, weights) - expected) < 0.01 + doubt).all()
        assert np.isscalar(sizes) or not doubt[:2].any()


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "int8"])
def test_nan_reaches_its_own_row_and_no_other(bench, dtype):
    x = normal(3, 70)
    x[1, 69] = np.nan
    assert np.isnan(bench.multiply(dtype, x, normal(5, 70))).tolist() == [[False] * 5, [True] * 5, [False] * 5]


def test_every_finite_float16_weight_keeps_its_value(bench):
    weights = np.arange(2**16, dtype=np.uint16).view(np.float16)
    weights = weights[np.isfinite(weights)].reshape(-1, 32)
    assert (bench.multiply("float32", np.eye(32), weights) == weights.T).all()


ELEMENTWISE = {
    "add": np.add,
    "multiply": np.multiply,
    "at_least": np.maximum,
    "at_most": np.minimum,
    "swish": lambda x, slope: x * (1 + np.tanh(slope * x / 2)) / 2,
    "relu2": lambda x, y: np.maximum(x, 0) ** 2,
    "sigmoid": lambda x, y: (1 + np.tanh(x / 2)) / 2,
    "softplus": lambda x, y: np.maximum(x, 0) + np.log1p(np.exp(-abs(x))),
    "exp": lambda x, y: np.where(x > 89, np.inf, np.exp(x.clip(max=89))),
    "soft_cap": lambda x, cap: cap * np.tanh(x / cap),
    "silu": lambda x, y: x * (1 + np.tanh(x / 2)) / 2,
    "tanh": lambda x, y: x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))) / 2,
    "erf": lambda x, y: x * (1 + np.vectorize(math.erf)(x / math.sqrt(2))) / 2,
}


@pytest.mark.parametrize("name", ELEMENTWISE)
def test_elementwise(bench, name):
    x, y = normal(19, 45) * 4, np.abs(normal(19, 45, seed=1)) + 1
    x[0, :6] = [0, 100, -100, 1e6, -1e6, np.nan]
    for other in (y, y[0], y[:, :1], 1.5):
        program, first, second = bench.program(x, other if np.ndim(other) == 2 else y)
        program.elementwise(name, first, second if np.ndim(other) == 2 else other)
        program.run()
        assert first.values == pytest.approx(ELEMENTWISE[name](x.astype(float), other), 2e-6, 2e-6, nan_ok=True)


@pytest.mark.parametrize(("runs", "width"), [(1, 1), (1, 100), (3, 7), (5, 16), (2, 33)])
@pytest.mark.parametrize("centres", [False, True])
def test_norm(bench, runs, width, centres):
    x, scale, shift = normal(4, runs * width) + 2, normal(width), normal(width, seed=1)
    program, tensor = bench.program(x)
    out = program.norm("out", tensor.split_heads(width), scale, shift if centres else None, 0.01)
    program.run()
    x = x.reshape(4, runs, width).astype(float)
    x -= x.mean(2, keepdims=True) * centres
    expected = x / np.sqrt((x * x).mean(2, keepdims=True) + 0.01) * scale + shift * centres
    assert out.values == pytest.approx(expected.reshape(4, -1), abs=1e-5)


@pytest.mark.parametrize(("size", "half"), [(2, 1), (10, 3), (64, 32), (80, 17)])
def test_rotation(bench, size, half):
    x, angles = normal(5, 3 * size), normal(5, half)
    program, tensor, cos, sin = bench.program(x, np.cos(angles), np.sin(angles))
    program.rotate(tensor.split_heads(size), cos, sin)
    program.run()
    heads = x.reshape(5, 3, size)
    turned = (heads[..., :half] + 1j * heads[..., half : 2 * half]) * np.exp(1j * angles)[:, None]
    expected = np.concatenate([turned.real, turned.imag, heads[..., 2 * half :]], 2)
    assert tensor.values == pytest.approx(expected.reshape(5, -1), abs=1e-5)


def test_gather(bench):
    x, indices, batch = normal(9, 21), np.array([8, 0, 8, 3]), Batch(4)
    program, tensor = bench.program(x)
    out = program.gather("out", tensor, batch, indices)
    batch.resize(4)
    program.run()
    assert (out.values == x[indices]).all()


def test_columns(bench):
    program, tensor = bench.program(x := normal(9, 32))
    out = program.columns("out", tensor, 13, 19)
    program.run()
    assert (out.values == x[:, 13:]).all()


def test_the_functions_are_all_tested():
    assert ELEMENTWISE.keys() == OUR_FUNCTIONS.keys()


@pytest.mark.parametrize("width", [1, 15, 16, 97, 5001])
def test_summary_of_logits(bench, width):
    # All are negative, so that the padding would win. Whole numbers tie, and the first must be named.
    logits = np.rint(normal(6, width) * [[1], [1], [2], [5], [30], [300]]) - 2000
    program, tensor = bench.program(logits)
    summary = program.softmax_stats(tensor, tensor.batch)
    program.run()
    assert (summary.best == logits.argmax(1)).all()
    assert list(map(summary.log_normalizer, range(6))) == pytest.approx(np.logaddexp.reduce(logits, 1), abs=2e-4)
    assert summary.sums == pytest.approx(np.exp(logits - logits.max(1, keepdims=True)).sum(1), rel=1e-5)


class Attending:
    """One sequence's queries, keys and values, and a cache whose pages are in no order."""

    def __init__(self, bench, cache, heads, length, window=0, cap=0, threads=1, has_sinks=False):
        if cache == "bfloat16" and not bench.target.has_bfloat16:
            pytest.skip("this processor has no bfloat16 arithmetic")
        self.heads, self.window, self.cap = heads, window, cap
        self.sinks = normal(heads.queries) * 3 if has_sinks else None
        counts = heads.queries, heads.keys, heads.keys
        self.inputs = [normal(length, count * heads.size, seed=seed) for seed, count in enumerate(counts)]
        self.pages = np.random.default_rng(0).permutation(40).tolist()
        self.program, *self.tensors = bench.program(*self.inputs)
        cached = bfloat16_products(bench.target) if cache == "bfloat16" else FloatWeights(cache)
        self.attention = PagedAttention(heads, cached, 40, self.tensors[0].batch, threads)
        query, *new = self.tensors
        self.out = self.attention.record(self.program, 1, query, new, window, heads.size**-0.5, cap, self.sinks)

    def run(self, *cuts):
        results = []
        for start, end in pairwise(cuts):
            for tensor, values in zip(self.tensors, self.inputs, strict=True):
                tensor.values[: end - start] = values[start:end]
            self.attention.plan([Extension(self.pages, start, end - start)])
            self.program.run()
            results.append(self.out.values[: end - start].copy())
        return np.concatenate(results)

    def expected(self, cache):
        query, key, value = (each.reshape(len(each), -1, self.heads.size).swapaxes(0, 1) for each in self.inputs)
        key, value = (rounded(each, cache).repeat(len(query) // len(each), 0) for each in (key, value))
        scores = query @ key.swapaxes(1, 2) * self.heads.size**-0.5
        scores = self.cap * np.tanh(scores / self.cap) if self.cap else scores
        distances = np.subtract.outer(*[np.arange(key.shape[1])] * 2)
        weights = np.exp(scores) * (distances >= 0) * (distances < (self.window or 10**6))
        sunk = 0 if self.sinks is None else np.exp(self.sinks)[:, None, None]
        return (weights @ value / (weights.sum(2, keepdims=True) + sunk)).swapaxes(0, 1).reshape(len(distances), -1)


@pytest.mark.parametrize("cache", CACHES)
@pytest.mark.parametrize(
    ("heads", "length", "window", "cap"),
    [((1, 1, 1), 70, 1, 0), ((6, 2, 7), 530, 0, 0), ((13, 1, 33), 300, 41, 2.0), ((2, 2, 80), 560, 257, 0)],
)
def test_attention(bench, cache, heads, length, window, cap):
    whole, pieces = (
        Attending(bench, cache, Heads((0, 1), *heads), length, window, cap, threads, cap > 0) for threads in (1, 64)
    )
    ours = whole.run(0, length)
    assert np.abs(ours - whole.expected(cache)).max() < (0.03 if cache == "bfloat16" else 1e-5)
    # With 64 threads in mind, the plan splits each context into its segments.
    assert (pieces.run(0, 1, 31, 33, length - 20, length - 3, length - 1, length) == ours).all()


@pytest.mark.parametrize("cache", CACHES)
def test_a_value_that_is_not_finite_spoils_its_own_sequence_from_there_on_and_no_later_one(bench, cache):
    attending = Attending(bench, cache, Heads((0, 1), 1, 1, 8), 20)
    sound = attending.run(0, 20)
    value, attending.inputs[2][11, 3] = attending.inputs[2][11, 3], np.inf
    spoiled = attending.run(0, 20)
    assert (spoiled[:11] == sound[:11]).all()
    assert np.isnan(spoiled[11:]).all()
    attending.inputs[2][11, 3] = value
    assert (attending.run(0, 5) == sound[:5]).all()


def shape_registers_or_read_them(f):
    arguments, *_ = f.arguments
    shapes, reads = f.load(I64, arguments), f.load(I64, arguments + 8)
    for instruction, condition in (("ldtilecfg", reads.equals(0)), ("sttilecfg", reads > 0)):
        with f.when(condition):
            f.intrinsic(f"llvm.x86.{instruction}", VOID, f.pointer(shapes))


@pytest.mark.skipif(not HOST.has_amx, reason="this processor has no AMX")
@pytest.mark.parametrize("their_rows", [8, 16])
def test_another_librarys_shapes_of_amx_registers_are_neither_used_nor_lost(their_rows):
    bench, x, weights = Bench(HOST), normal(32, 64), normal(3200, 64)
    expected = bench.multiply("bfloat16", x, weights)
    call = CFUNCTYPE(None, *[c_int64] * 4)(bench.compiler.address(Kernel(shape_registers_or_read_them)))
    theirs = np.array([1, *[0] * 15, *[32, 0] * 8, *[0] * 16, *[their_rows] * 8, *[0] * 8], np.uint8)
    afterwards = np.zeros_like(theirs)
    call(address(arguments := np.array([address(theirs), 0])), 0, 0, 0)
    assert (bench.multiply("bfloat16", x, weights) == expected).all()
    arguments[:] = address(afterwards), 1
    call(address(arguments), 0, 0, 0)
    assert (afterwards == theirs).all()


def test_shapes_and_pages_are_checked_before_a_kernel_sees_them():
    bench = Bench(HOST)
    program, x, y = bench.program(normal(2, 8), normal(2, 9))
    matrix = Packer(bench.compiler, bench.threads, "float32").pack([normal(9, 7)])
    plan = Attending(bench, "float32", Heads((0, 1), 1, 1, 8), 40).attention.plan
    for mistake in (
        lambda: program.multiply([(x, Product(matrix, y, None))]),
        lambda: program.elementwise("add", x, y),
        lambda: program.norm("out", x, normal(9), None, 0),
        lambda: program.rotate(x, y, y),
        lambda: x.split_heads(3),
        lambda: x.batch.resize(3),
        lambda: plan([Extension([40], 0, 1)]),
        lambda: plan([Extension([-1], 0, 1)]),
        lambda: plan([Extension([0], 30, 3)]),
        lambda: plan([Extension([0, 1], 0, 41)]),
    ):
        with pytest.raises(ValueError, match=r"do not fit|has room for"):
            mistake()


X86, ARM = "x86_64-unknown-linux-gnu", "aarch64-unknown-linux-gnu"
AVX512 = "avx512f avx512bw avx512vl fma f16c ssse3"
AMX = "amx-tile amx-bf16 amx-int8"


@pytest.mark.parametrize(
    ("triple", "features", "weights", "instruction"),
    [
        (X86, f"{AVX512} avx512bf16", BFLOAT16_PAIRS, "vdpbf16ps"),
        (X86, f"{AVX512} avx512vnni", INT8, "vpdpbusd"),
        (X86, f"{AVX512} {AMX}", MatrixPairs(), "tdpbf16ps"),
        (X86, f"{AVX512} {AMX}", INT8, "tdpbsud"),
        (X86, "avx2 avxvnni fma f16c ssse3", INT8, "vpdpbusd"),
        (X86, f"{AVX512} avx512vnni", BlockWeights("Q6_K"), "vpdpbusd"),
        (X86, AVX512, BlockWeights("IQ4_NL"), "vpmaddubsw"),
        (ARM, "neon dotprod sve", BlockWeights("MXFP4"), "sdot"),
        (ARM, "neon", FLOAT32, "fmla"),
        (ARM, "neon dotprod", INT8, "sdot"),
        (ARM, "neon bf16", BFLOAT16_PAIRS, "bfdot"),
    ],
)
def test_other_processors_get_their_own_instructions(triple, features, weights, instruction):
    target = Target(triple, "generic", frozenset(features.split()))
    module = optimized_module(target, Kernel(linear.linear, (weights,)))
    assert instruction in target_machine(target).emit_assembly(module)
