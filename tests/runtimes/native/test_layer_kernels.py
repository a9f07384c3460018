"""The kernels of recurrent layers and of experts against plain NumPy, at awkward sizes."""

import numpy as np
import pytest
from kernel_bench import Bench, normal
from targets import HOST, TARGETS

from tokenseam.model.operations import Routing
from tokenseam.runtimes.hybrid import StatePlan
from tokenseam.runtimes.native.experts import Dispatcher
from tokenseam.runtimes.native.matrices import Packer
from tokenseam.runtimes.native.states import States
from tokenseam.runtimes.native.tensors import Product

LENGTH = 20


@pytest.fixture(scope="module", params=TARGETS)
def bench(request):
    return Bench(TARGETS[request.param])


def run_in_pieces(program, states, tensors, arrays, out):
    """The result in one chunk. Two sequences that go on from states kept inside it must give the same bits."""

    def run(rows, *plans):
        tensors[0].batch.resize(len(rows))
        for tensor, array in zip(tensors, arrays, strict=True):
            tensor.values[: len(rows)] = array[rows]
        states.plan(plans)
        program.run()
        return out.values[: len(rows)].copy()

    whole = run(range(LENGTH), StatePlan(None, [(0, 2), (11, 0), (LENGTH - 1, 1)]))
    rows = [*range(12, LENGTH), 1, 2]
    assert (run(rows, StatePlan(0, [(LENGTH - 13, 0)]), StatePlan(2, [(1, 1)])) == whole[rows]).all()
    assert (run([3, 0], StatePlan(1, [(0, 1)]), StatePlan(None, [(0, 2)])) == whole[[3, 0]]).all()
    return whole


@pytest.mark.parametrize(("width", "taps"), [(1, 1), (17, 2), (300, 4)])
def test_convolution(bench, width, taps):
    x, weights, bias = normal(LENGTH, width), normal(width, taps, seed=1), normal(width)
    program, tensor = bench.program(x)
    states = States(3, tensor.batch)
    states.convolve(program, [(tensor, weights, bias)])
    past = np.pad(x, [(taps - 1, 0), (0, 0)])
    expected = bias + sum(past[tap : tap + LENGTH] * weights[:, tap] for tap in range(taps))
    assert run_in_pieces(program, states, [tensor], [x], tensor) == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize("is_delta", [False, True])
@pytest.mark.parametrize(
    ("heads", "key_heads", "neighbours", "key_size", "value_size"),
    [(1, 1, 1, 1, 1), (6, 2, 3, 5, 17), (4, 2, 1, 33, 70)],
)
def test_recurrence(bench, is_delta, heads, key_heads, neighbours, key_size, value_size):
    query, key = (normal(LENGTH, key_heads, key_size, seed=seed) / 6 for seed in (0, 1))
    value, (decay, rate) = normal(LENGTH, heads, value_size, seed=2), np.abs(np.tanh(normal(2, LENGTH, heads)))
    arrays = [each.reshape(LENGTH, -1) for each in (query, key, value, decay, rate)]
    program, *tensors = bench.program(*arrays)
    states, sizes = States(3, tensors[0].batch), (key_size, key_size, value_size, 1, 1)
    out = states.recur(program, list(map(type(tensors[0]).split_heads, tensors, sizes)), neighbours, is_delta)

    expected = np.zeros(value.shape)
    for head in range(heads):
        state, own = np.zeros((key_size, value_size)), head // neighbours % key_heads
        for row in range(LENGTH):
            state *= decay[row, head]
            state += np.outer(key[row, own], rate[row, head] * (value[row, head] - is_delta * key[row, own] @ state))
            expected[row, head] = query[row, own] @ state
    assert run_in_pieces(program, states, tensors, arrays, out) == pytest.approx(expected.reshape(LENGTH, -1), abs=1e-5)


def test_slots_are_checked_before_a_kernel_sees_them():
    states = States(3, Bench(HOST).program(normal(2, 8))[1].batch)
    for plan in ((3, [(1, 0)]), (-1, [(1, 0)]), (0, [(1, 3)]), (0, [(2, 0)]), (0, [(0, 0)]), (0, [(1, 0), (1, 1)])):
        with pytest.raises(ValueError, match="do not fit"):
            states.plan([StatePlan(*plan)])


def through_experts(bench, x, logits, rule, weights, biases):
    program, rows, scores = bench.program(x, logits)
    dispatcher = Dispatcher(program, rows.batch, len(weights), rule.chosen)
    routed = dispatcher.dispatch(rows, scores, rule)
    results = program.tensor("results", routed.batch, weights.shape[1])
    matrix = Packer(bench.compiler, bench.threads, "float32").pack(weights, len(weights))
    program.multiply([(routed, Product(matrix, results, biases))])
    out = dispatcher.combine(results)
    program.run()
    return out.values, routed.batch.blocks[: routed.batch.block_count.cell[0]]


@pytest.mark.parametrize("scoring", ["softmax", "sigmoid"])
@pytest.mark.parametrize("normalizes", [False, True])
@pytest.mark.parametrize(("rows", "experts", "chosen"), [(1, 1, 1), (3, 37, 4), (300, 3, 3)])
def test_experts(bench, scoring, normalizes, rows, experts, chosen):
    x, logits, weights = normal(rows, 21), normal(rows, experts, seed=1) * 2, normal(experts, 35, 21)
    rule = Routing(chosen, scoring, normalizes, normal(experts) * (scoring == "sigmoid"), normal(experts, seed=1))
    ours, blocks = through_experts(bench, x, logits, rule, weights, biases := normal(experts, 35))

    scores = np.exp(logits) / (np.exp(logits).sum(1, keepdims=True) if scoring == "softmax" else np.exp(logits) + 1)
    ranks = (-scores - rule.bias).argsort(1).argsort(1)
    scores *= ranks < chosen
    scores /= scores.sum(1, keepdims=True) if normalizes else 1
    results = np.einsum("eoi,ri->reo", weights, x.astype(float)) + biases
    assert ours == pytest.approx(np.einsum("re,reo->ro", scores * rule.gains, results), abs=1e-4)
    assert (through_experts(bench, x[-1:], logits[-1:], rule, weights, biases)[0] == ours[-1:]).all()
    # Only the chosen experts are read, once for each 256 of their rows.
    assert np.bincount(blocks[:, 2], minlength=experts).tolist() == (-(-(ranks < chosen).sum(0) // 256)).tolist()


@pytest.mark.parametrize("scoring", ["softmax", "sigmoid"])
def test_logits_that_are_not_finite_choose_real_experts_and_spoil_no_other_row(bench, scoring):
    logits = normal(4, 5)
    logits[1], logits[2] = np.nan, -np.inf
    rule = Routing(3, scoring, True, np.zeros(5), np.ones(5))
    ours, blocks = through_experts(bench, normal(4, 8), logits, rule, normal(5, 8, 8), normal(5, 8))
    assert np.isnan(ours[1]).all()
    assert np.isfinite(ours[[0, 3]]).all()
    assert set(blocks[:, 2]) <= set(range(5))
