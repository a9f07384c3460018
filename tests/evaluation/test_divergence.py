"""The parts of a KL divergence: the stored distributions, their bound, the windows, and the matching of answers."""

import io
import random
from pathlib import Path

import numpy as np
import pytest
from byte_model import TEMPLATE, write_byte_model
from scipy.special import log_softmax

from tokenseam import Codec, TokenseamError
from tokenseam.evaluation.execution.distributions import DistributionFile, Entry, file_size, kl_divergence, packed_row
from tokenseam.evaluation.execution.documents import fitted
from tokenseam.evaluation.suites.matching import answer_text, normalized
from tokenseam.runtimes.interface import Logprob
from tokenseam.text.examples import learned_spans
from tokenseam.text.replies.plan import plan_reply

# As users have it on disk, so it is never edited. Document 0 has one row, of the logits 1, 3 and -inf.
VERSION_1 = (
    b"tokenseam logits\x01\0\0\0\x03\0\0\0" + b"v" * 32 + b"i" * 32
    + b"\0\0\0\0\0\0\0\0\x01\0\0\0\0\0\0\0" + b"l" * 16 + b"w" * 16
    + b"\x47\x82\x6f\x5e" + b"\x01\0\0\0\0\0\0\xc0" + b"\0\x10\0\0\xff\xff"
)  # fmt: skip


def codes(logits):
    return np.frombuffer(packed_row(Logprob(0.0, True, ((0, 0.0),), logits)), "<u2", offset=12)


def exact(baseline, model):
    before, after = (log_softmax(each.astype(np.float64)) for each in (baseline, model))
    return float(np.exp(before) @ (before - after))


def test_a_file_of_version_1_is_read_and_written(tmp_path):
    (path := tmp_path / "file").write_bytes(VERSION_1)
    with path.open("rb") as opened:
        file = DistributionFile(opened, path)
        file.begin_reading()
        entry = file.next_entry(0)
        row = file.unpacked(*file.read_rows(entry, 0, 1))
    assert (entry[:4], row.best, row.logprob) == ((0, 1, b"l" * 16, b"w" * 16), 1, -2)
    assert kl_divergence(row.codes, np.float32([0, 0, -np.inf])) == pytest.approx(0.327813, abs=1e-6)

    with path.open("w+b") as opened:
        file = DistributionFile(opened, path)
        file.begin_writing(3, b"v" * 32, b"i" * 32)
        file.add_entry(Entry(*entry[:4]))
        file.add_rows([packed_row(Logprob(-2.0, False, ((1, 0.0),), np.float32([1, 3, -np.inf])))])
    assert (path.read_bytes(), file_size(3, 1, 1)) == (VERSION_1, len(VERSION_1))
    with pytest.raises(TokenseamError, match="format version 2"):
        DistributionFile(io.BytesIO(VERSION_1.replace(b"logits\x01", b"logits\x02")), Path()).begin_reading()


@pytest.mark.parametrize("width", [3, 1000, 150_000])
def test_a_divergence_is_within_its_stated_bound(width):
    draw = np.random.default_rng(width)
    for spread in (0.1, 3, 15):
        for noise in (1e-4, 0.01, 0.3, 30):
            baseline = draw.normal(20, spread, width).astype(np.float32)
            model = baseline + draw.normal(5, noise, width).astype(np.float32)
            expected = max(exact(baseline, model), 0)
            bound = 0.0005 * (expected + (2 * expected) ** 0.5) + 0.00001
            assert abs(kl_divergence(codes(baseline), model) - expected) <= bound
        assert kl_divergence(codes(baseline), baseline) == 0


def test_ids_that_are_ruled_out_or_padding():
    baseline, lowest = np.float32([1, 2, 3, -np.inf]), np.finfo(np.float32).min
    expected = pytest.approx(exact(baseline[:3], np.float32([3, 2, 1])), abs=1e-6)
    for model in ([3, 2, 1, -np.inf], [3, 2, 1, lowest], [3, 2, 1], [3, 2, 1, -np.inf, 9]):
        assert kl_divergence(codes(baseline), np.float32(model)) == expected
    assert kl_divergence(codes(baseline), np.float32([-np.inf, 2, 1, 0])) == np.inf


def test_windows_score_each_learned_token_once_with_its_context():
    draw = random.Random(0)
    for _ in range(500):
        length, window, bos = draw.randint(2, 60), draw.randint(1, 20), draw.choice([0, None])
        share = draw.random()
        labels = [-100, *(at if draw.random() < share else -100 for at in range(1, length))]
        scored = []
        for ids, spans in fitted(range(length), [range(*each) for each in learned_spans(labels)], window, bos):
            assert len(ids) == spans[-1].stop <= window + 1
            keeps_bos = bos == 0 and window > 2
            assert list(ids[keeps_bos:]) == list(range(ids[keeps_bos], ids[-1] + 1))
            assert ids[0] == 0 or not keeps_bos
            for at in (at for span in spans for at in span):
                assert at >= min(ids[at], window // 2) and ids[at - 1] == ids[at] - 1
                scored.append(ids[at])
        assert scored == [label for label in labels if label != -100]


@pytest.mark.parametrize(
    ("first", "second", "are_same"),
    [
        ("Paris.", " paris", True),
        ("**New\n York**", "“new york”", True),
        ("Straße", "STRASSE", True),
        ("It is 3.14.", "it is 3.14", True),
        ("3.14", "314", False),
        ("3.14", "3 14", False),
        ("-5", "5", False),
        (".5", "5", False),
        ("C#", "C", False),
        ("A", "", False),
        ("?", "!", False),
    ],
)
def test_normalized_answers(first, second, are_same):
    assert (normalized(first) == normalized(second)) == are_same


def test_reasoning_is_no_part_of_an_answer(tmp_path):
    thought = "{% if message.reasoning_content %}<think>{{ message.reasoning_content }}</think>{% endif %}"
    codec = Codec.load(
        write_byte_model(tmp_path, TEMPLATE.replace("{{ message.content", thought + "{{ message.content"))
    )
    plan = plan_reply(codec, codec.encode_chat([{"role": "user", "content": "Hi"}]))
    assert answer_text(codec, plan, codec.encode("<think>Hm.</think> Yes<|end|>", False)) == "Yes"
