"""What is found in the files that real models ship, and what is not."""

import pytest
from gguf_models import gguf_path
from planted import checked, compared, finding, found, sides
from vocabularies import GPT2, MISTRAL_V1, TEKKEN, with_markers_of

FOUND = {
    "baichuan2-13b-chat": {"error template-missing"},
    "deepseek-coder-6.7b-instruct": {"warning bos-missing", "warning pair-split"},
    "falcon": {"error eos-missing", "note template-missing"},
    "llama-2-7b": {"warning ban-special-tokens", "warning pair-split", "note template-missing"},
    "llama-3.2-3b-instruct": {"warning ban-special-tokens", "warning bos-doubled"},
    "mistral-7b-instruct-v0.2": {"warning ban-special-tokens", "warning bos-doubled", "warning pair-split"},
    "phi-3-mini": {"error eos-end-of-turn", "warning pair-split", "warning template-drops-message"},
    "qwen-7b-chat": {"warning eos-missing", "note template-missing"},
    "qwen2.5-7b-instruct": set(),
    "yi-6b-chat": {"warning eos-conflict"},
}


@pytest.mark.parametrize("name", FOUND)
def test_real_folders(shared, name):
    assert found(checked(shared / "tokenizers" / name)) == FOUND[name]


def test_models_on_the_hub(smollm):
    assert found(checked(smollm)) == set()
    assert found(checked(GPT2)) == {"note template-missing"}


def test_auto_tokenizer_differs_for_smollm(smollm, other_loaders):
    assert found(checked(smollm)) == {"warning tokenizer-mismatch"}


def test_a_pair_that_is_encoded_apart():
    joint, apart = sides(checked(MISTRAL_V1), "pair-split")
    assert apart == [*joint[:-1], 28705, joint[-1]]


def test_a_ban_that_starts_with_bos():
    assert sides(checked(TEKKEN), "ban-special-tokens") == [[3265], [1, 3265]]


def test_llama_2s_answer(shared):
    assert sides(checked(shared / "tokenizers/llama-2-7b"), "pair-split") == [
        [673, 29901, 319],
        [673, 29901, 29871, 319],
    ]


def test_an_end_that_one_eos_misses(shared):
    assert sides(checked(shared / "tokenizers/phi-3-mini"), "eos-end-of-turn") == [[32000, 32007], [32000]]
    assert sides(checked(shared / "tokenizers/yi-6b-chat"), "eos-conflict") == [[7, 2], [7]]


def test_baichuan_given_chatml_and_other_templates(shared):
    model = shared / "tokenizers/baichuan2-13b-chat"
    right, chatml = sides(checked(model), "template-missing")
    assert (right[0], right[-1], len(right), 195 in chatml) == (195, 196, 3, False)

    def errors(name):
        report = checked(model, chat_template=str(shared / f"templates/template_{name}.jinja"))
        return {each.code for each in report.findings if each.severity == "error"}

    assert errors("baichuan") == set()
    assert errors("baichuan.old-2024-01") == {"template-format", "template-generation-prompt"}
    assert errors("chatml") == {"template-format", "template-unknown-marker"}


def test_alpacas_template_writes_no_stop_token(shared):
    template = str(shared / "templates/template_alpaca.jinja")
    assert "error eos-end-of-turn" in found(checked(shared / "tokenizers/llama-2-7b", chat_template=template))


def test_a_model_with_no_eos_is_still_checked(shared):
    report = checked(shared / "tokenizers/falcon")
    assert "--eos-token" in finding(report, "eos-missing").fix
    assert {"pair-split", "roundtrip", "ban-special-tokens"} <= set(report.passed)


def test_a_real_conversion_against_its_source_and_another_model(shared):
    converted = gguf_path(shared, "llama-spm")
    assert compared(converted, shared / "tokenizers/llama-2-7b").findings == []
    other = found(compared(converted, shared / "tokenizers/mistral-7b-instruct-v0.2"))
    assert other == {"error against-vocabulary", "error against-ids", "error against-chat"}


@pytest.mark.parametrize(
    ("name", "ends"),
    [
        ("2026/google-gemma-4-31B-it", ["<eos>", "<turn|>", "<|tool_response>"]),
        ("CohereForAI-c4ai-command-r7b-12-2024-tool_use", ["<|END_OF_TURN_TOKEN|>"]),
        ("2026/upstage-Solar-Open-100B", ["<|endoftext|>", "<|flush|>", "<|calls|>"]),
    ],
)
def test_templates_whose_turns_hold_reasoning_in_their_own_markers(shared, tmp_path, name, ends):
    report = checked(with_markers_of(tmp_path, (shared / f"templates/{name}.jinja").read_text(), ends))
    assert {"template-generation-prompt", "eos-end-of-turn"} <= set(report.passed)
    assert not report.fails(strict=False)
