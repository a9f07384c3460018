"""On real weights, with a tokenizer that puts a space before every text, as Llama's does."""

from tokenseam import LLM
from tokenseam.evaluation.comparison import compare
from tokenseam.evaluation.execution.request_runner import DocumentKey, RequestRunner
from tokenseam.evaluation.execution.work import local_model
from tokenseam.evaluation.run import grade
from tokenseam.evaluation.settings import EvalSettings
from tokenseam.evaluation.suites.question_suite import QuestionSuite


def test_separate_encoding_scores_a_stray_space(benchmark_module, smollm, example, tmp_path):
    llm = LLM(benchmark_module("pair_encoding").with_leading_space(smollm, tmp_path), dtype="float32")
    settings = EvalSettings(limit=2)
    joint, separate = (
        grade(
            [QuestionSuite(example, settings)],
            RequestRunner(local_model(llm), pair_encoding=name, keep_samples=True, progress=False),
            settings,
        )
        for name in ("joint", "separate")
    )
    space = llm.codec.table.token_bytes.index(b" ")
    for source in (DocumentKey("questions", 0), DocumentKey("questions", 1)):
        for sound, faulty in zip(joint.records[source], separate.records[source], strict=True):
            ((context, choice),), ((same_context, other_choice),) = sound.parts, faulty.parts
            assert (same_context, list(other_choice)) == (context, [space, *choice])
            assert abs(faulty.logprob - sound.logprob) > 0.1

    comparison = compare(joint, separate)
    first = comparison.first_difference
    assert comparison.requests_with_other_ids == comparison.requests == 8
    assert comparison.changes[0].logprob_gap > 1
    assert (first.after.endswith("Answer:"), first.baseline.text, first.token.text) == (True, " a", " ")
