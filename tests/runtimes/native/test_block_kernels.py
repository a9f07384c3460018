"""GGUF's quantized types against the `gguf` package, for every processor that this one can stand in for."""

import subprocess
from shutil import which

import numpy as np
import pytest
from gguf import GGMLQuantizationType, quants
from kernel_bench import Bench, normal
from targets import HOST, TARGETS

from tokenseam.checkpoint.gguf_types import MXFP4_IN_PAIRS, TENSOR_TYPES, block_dtype
from tokenseam.runtimes.native.compiler import Kernel, optimized_module, target_machine
from tokenseam.runtimes.native.kernels.block_types import BLOCK_TYPES
from tokenseam.runtimes.native.kernels.blocks import BlockWeights, dequantize, pack
from tokenseam.runtimes.native.kernels.ir import I16
from tokenseam.runtimes.native.kernels.target import Target
from tokenseam.runtimes.native.matrices import Packer


@pytest.fixture(params=BLOCK_TYPES)
def name(request):
    return request.param


@pytest.fixture(scope="module", params=TARGETS)
def bench(request):
    return Bench(TARGETS[request.param])


def random_blocks(name, rows, count, filler=None):
    """Random bytes reach every level and factor. Only the scales are kept finite. The values come second."""
    draw, kind = np.random.default_rng([rows, count]), BLOCK_TYPES[name]
    raw = draw.integers(0, 256, (rows, count, kind.size), np.uint8)
    if filler is not None:
        raw[:] = filler
    for field, at in kind.fields():
        if field == I16:
            # Small blocks of real models have subnormal scales.
            scales = draw.normal(size=(rows, count, 1)) * draw.choice([1e-2, 1e-5], (rows, count, 1))
            raw[..., at : at + 2] = scales.astype(np.float16).view(np.uint8)
    if "MXFP4" in name:
        raw[..., 0] = draw.integers(110, 130, (rows, count))
    raw = raw.reshape(rows, -1)
    values = quants.dequantize(raw, GGMLQuantizationType[name.split()[0]])
    if name == MXFP4_IN_PAIRS.name:
        values = values.reshape(rows, count, 2, 16).swapaxes(2, 3).reshape(rows, -1)
    return raw.view(block_dtype(name)), values


def rounded_to_8_bits(x):
    groups = x.reshape(len(x), -1, 32)
    scales = np.abs(groups).max(2, keepdims=True) / np.float32(127)
    return (np.rint(groups * (1 / scales).astype(float)) * scales).reshape(x.shape)


def assert_product(ours, x, weights):
    assert (
        np.abs(ours - x @ weights.T.astype(float)) <= 1e-6 * np.abs(x).sum(1)[:, None] * np.abs(weights).max(1)
    ).all()


def test_the_layout_has_the_size_that_files_give_it(name):
    assert (name, 32 * BLOCK_TYPES[name].groups, BLOCK_TYPES[name].size) in [*TENSOR_TYPES.values(), MXFP4_IN_PAIRS]


def test_rows_keep_their_exact_values(bench, name):
    blocks, values = random_blocks(name, 37, 3)
    assert np.array_equal(Packer(bench.compiler, bench.threads, "as stored").as_float32(blocks), values)


def test_panels_keep_each_value(bench, name):
    blocks, values = random_blocks(name, 37, 2)
    x = np.eye(values.shape[1], dtype=np.float32)
    assert_product(bench.multiply("as stored", x, blocks), x, values)


def test_products(bench, name):
    for rows, width, outputs in [(1, 256, 1), (2, 288, 33), (3, 800, 31), (33, 544, 70), (259, 256, 161)]:
        blocks, values = random_blocks(name, outputs, width // (32 * BLOCK_TYPES[name].groups))
        x, bias = normal(rows, values.shape[1]), normal(outputs)
        ours = bench.multiply("as stored", x, blocks)
        assert_product(ours, rounded_to_8_bits(x), values)
        assert (bench.multiply("as stored", x[-1:], blocks) == ours[-1:]).all()
        assert np.abs(bench.multiply("as stored", x, blocks, bias) - ours - bias).max() < 1e-6 * (abs(ours).max() + 4)


def test_float32_arithmetic_rounds_no_row(bench):
    blocks, values = random_blocks(MXFP4_IN_PAIRS.name, 70, 9)
    x = normal(35, values.shape[1])
    assert_product(bench.multiply("float32", x, blocks), x, values)


@pytest.mark.parametrize("filler", [0, 0x77, 0x7F, 0x80, 0xFF])
def test_sums_do_not_overflow_at_the_largest_levels(bench, name, filler):
    blocks, values = random_blocks(name, 2, 1, filler)
    x = np.ones((2, values.shape[1]), np.float32) * np.float32([[1], [-1]])
    assert_product(bench.multiply("as stored", x, blocks), x, values)


def test_nan_reaches_its_own_row_and_no_other(bench, name):
    blocks, values = random_blocks(name, 5, 2)
    x = normal(3, values.shape[1])
    x[1, -1] = np.nan
    assert np.isnan(bench.multiply("as stored", x, blocks)).tolist() == [[False] * 5, [True] * 5, [False] * 5]


def test_every_processor_with_fused_arithmetic_gives_the_same_bits(name):
    blocks, values = random_blocks(name, 40, 9)
    x, targets = normal(5, values.shape[1]), [each for each in TARGETS.values() if each.has_fma]
    if len(targets) < 2:
        pytest.skip("this processor has no fused multiplication and addition")
    assert len({Bench(target).multiply("as stored", x, blocks).tobytes() for target in targets}) == 1


@pytest.mark.skipif(not (HOST.is_x86 and which("as")), reason="needs an x86 assembler")
@pytest.mark.parametrize("emit", [pack, dequantize])
def test_avx512_code_has_only_operands_that_its_instructions_can_take(name, emit, tmp_path):
    # LLVM encodes such an instruction with another register, in silence. An assembler refuses it.
    features = {"avx512f", "avx512bw", "avx512vl", "avx512dq", "fma", "f16c", "ssse3"}
    target = Target("x86_64-unknown-linux-gnu", "icelake-server", frozenset(features))
    code = target_machine(target).emit_assembly(optimized_module(target, Kernel(emit, (BlockWeights(name),))))
    done = subprocess.run(["as", "-o", tmp_path / "kernel.o"], input=code, text=True, capture_output=True)
    assert done.returncode == 0, done.stderr
