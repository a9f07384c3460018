import json
from dataclasses import fields

import numpy as np
import pytest
from byte_model import ASSISTANT, BOS, END, LO, SIZE, SYSTEM, USER
from fakes import fake_llm

from tokenseam import LLM, Codec, SamplingParams, StructuredOutputsParams, TokenseamError
from tokenseam.cli.sampling import SamplingOptions


@pytest.fixture
def saying(command, byte_model, monkeypatch):
    """Runs `generate` on a model that wants to write the text and stop, and whose second choice is "x"."""

    def run(text, *options):
        script = [BOS, *b">", *text.encode(), END]

        def logits_of(ids):
            logits = np.zeros(SIZE, np.float32)
            logits[ord("x")] = 30
            logits[script[min(len(ids), len(script) - 1)]] = 60
            return logits

        monkeypatch.setattr("tokenseam.llm.LLM", lambda **_: fake_llm(Codec.load(byte_model), logits_of))
        return command("generate", byte_model, ">", *options)

    return run


def test_the_text_alone_goes_to_standard_output(saying):
    assert saying("naïve 猫\tx\r\ny") == (0, "naïve 猫\tx\r\ny\n", "")


def test_a_cut_output_is_announced(saying):
    status, out, err = saying("abcdef", "--max-tokens", 3)
    assert (status, out) == (0, "abc\n")
    assert "cut at the limit of 3 tokens" in err


def test_a_structure_with_no_way_on_is_not_blamed_on_the_limit(saying):
    _, out, err = saying("ab", "--regex", "ab", "--allowed-token-ids", ord("a"), "--max-tokens", 9)
    assert (out, "is unfinished" in err, "limit" in err) == ("a\n", True, False)


def test_json_has_a_version(saying):
    assert json.loads(saying("a", "--json").out)["version"] == 1


def test_a_model_cannot_drive_the_terminal(saying):
    text = "a\x1b]0;title\x07\x9b2J\x08\x7f"
    assert saying(text).out == "a\\x1b]0;title\\x07\\u009b2J\\x08\\u007f\n"
    for options in (["--json"], ["--n", 2], ["--logprobs", 2]):
        assert saying(text, *options).out.replace("\n", "").isprintable()
    assert json.loads(saying(text, "--json").out)["outputs"][0]["text"] == text


def test_json_holds_ids_reasons_and_bytes(saying):
    result = json.loads(saying("é.b", "--json", "--stop", ".", "--logprobs", 1, "--prompt-logprobs", 0).out)
    (output,) = result["outputs"]
    assert result["prompt_token_ids"] == [BOS, ord(">")]
    assert [each and each["token_id"] for each in result["prompt_logprobs"]] == [None, ord(">")]
    assert (output["text"], output["finish_reason"], output["stop_reason"]) == ("é", "stop", ".")
    assert [token["bytes"] for token in output["logprobs"][:2]] == [[0xC3], [0xA9]]


def test_several_outputs_are_numbered(saying):
    assert saying("ab", "-n", 2).out == "--- output 1\nab\n--- output 2\nab\n"
    assert "--- output 2, score -" in saying("ab", "-n", 2, "--num-beams", 2, "--max-tokens", 4).out


def test_bans_come_from_flags_and_from_files(saying, tmp_path):
    file = tmp_path / "words.txt"
    file.write_bytes(b"\xef\xbb\xbfCAT\r\n\r\nhot dog\r\n")
    options = ["--bad-words-file", file, "--bad-word", "owl", "--bad-words-ignore-case"]
    ended = saying("a cat, catalog, hot dog, owl.", *options)
    assert ended.out == "a xat, catalog, xot dog, xwl.\n"
    assert f"tokenseam: banning 2 entries from {file}: 'CAT', 'hot dog'\n" in ended.err


@pytest.mark.parametrize(
    ("option", "value", "allowed"),
    [
        ("--regex", "x{3}", "xxx"),
        ("--choice", "yes", "yes"),
        ("--json-schema", '{"const": 7}', "7"),
        ("--grammar", 'start: "ok"', "ok"),
    ],
)
def test_structured_output(saying, tmp_path, option, value, allowed):
    if option in ("--json-schema", "--grammar"):
        (tmp_path / "shape").write_text(value, encoding="utf-8-sig")
        value = tmp_path / "shape"
    assert saying("abc", option, value, "--max-tokens", 9).out == allowed + "\n"


def test_a_part_of_a_schema_that_cannot_be_enforced_is_named_or_refused(command, byte_model, tmp_path):
    (schema := tmp_path / "schema.json").write_text('{"properties": {"tags": {"uniqueItems": true}}}')
    arguments = ("generate", byte_model, "a", "--max-tokens", 1, "--json-schema", schema)
    status, _, err = command(*arguments)
    assert (status, err.count("uniqueItems in 'tags'")) == (0, 1)
    assert command(*arguments, "--strict-schema").refused("uniqueItems in 'tags'")


def test_every_sampling_parameter_has_an_option():
    assert {field.name for field in fields(SamplingParams)} - {field.name for field in fields(SamplingOptions)} == {
        "cache_salt",
        "logprob_token_ids",
        "structured_outputs",
    }
    assert SamplingOptions().params() == SamplingParams()


def test_lists_are_read_as_people_type_them():
    options = SamplingOptions(
        logit_bias=["1=-5, 2=0.5", "3=1"], stop_token_ids=["[4, 5]", "6"], allowed_token_ids=["7 8"], json_object=True
    )
    assert options.params() == SamplingParams(
        logit_bias={1: -5, 2: 0.5, 3: 1},
        stop_token_ids=[4, 5, 6],
        allowed_token_ids=[7, 8],
        structured_outputs=StructuredOutputsParams(json_object=True),
    )


def test_a_real_run_equals_the_library_with_and_without_speculation(command, byte_model):
    params = SamplingParams(temperature=0.8, top_k=20, seed=3, max_tokens=12, repetition_penalty=1.2)
    expected = LLM(byte_model, dtype="float32").generate("abab", params)[0].outputs[0].token_ids
    options = "--temperature 0.8 --top-k 20 --seed 3 --max-tokens 12 --repetition-penalty 1.2 --dtype float32 --json"
    for speculation in ([], ["--prompt-lookup"], ["--no-prompt-lookup"], ["--draft-model", byte_model]):
        out = command("generate", byte_model, "abab", *options.split(), *speculation).out
        assert json.loads(out)["outputs"][0]["token_ids"] == expected


def test_a_chat_prompt_from_standard_input(command, byte_model):
    options = ["--chat", "--system", "s", "--max-tokens", 1, "--json"]
    out = command("generate", byte_model, "-", *options, stdin=b"\xef\xbb\xbfa\r\nb").out
    assert json.loads(out)["prompt_token_ids"] == [BOS, SYSTEM, *b"s", END, USER, *b"a\nb", END, ASSISTANT]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ("--temprature 1", "--temperature"),
        ("--max-tokens many", "--max-tokens"),
        ("--top-p 2", "top_p"),
        ("--temperature nan", "temperature"),
        ("--system s", "--chat"),
        ("--logit-bias 5", "ID=BIAS"),
        ("--logit-bias 9999=1", "outside the vocabulary"),
        ("--stop-token-ids a", "--stop-token-ids"),
        ("--regex a --json-object", "--json-object and --regex"),
        ("--regex (", "regex"),
        ("--regex a --strict-schema", "no schema to check"),
        ("--num-beams 2 --temperature 1", "num_beams"),
        ("--num-beams 2 --prompt-lookup", "prompt_lookup"),
        ("--bad-words-file absent.txt", "absent.txt"),
        ("--json-schema absent.json", "absent.json"),
        ("--max-model-len 4", "window"),
        ("--dtype float8", "float8"),
    ],
)
def test_a_wrong_call_gets_one_line(command, byte_model, options, cause):
    outcome = command("generate", byte_model, "abcdef", *options.split())
    assert outcome.refused(cause), outcome


def test_input_that_cannot_be_read_gets_one_line(command, byte_model, tmp_path):
    assert command("generate", tmp_path / "absent", "a").refused("no model at")
    assert command("generate", byte_model).refused("PROMPT")
    assert command("generate", byte_model, "-", stdin=b"caf\xe9").refused("UTF-8")
    assert command("generate", byte_model, "caf\udce9").refused("UTF-8")
    assert command("generat").refused("generate")


def test_a_failed_run_is_status_1_and_one_line(command, byte_model, monkeypatch):
    def fail(**_):
        raise MemoryError("no room\x1b[2J\nsecond line")

    monkeypatch.setattr("tokenseam.llm.LLM", fail)
    status, _, err = command("generate", byte_model, "a")
    assert (status, err.count("\n")) == (1, 1)
    assert "MemoryError: no room\\x1b[2J" in err


@pytest.mark.parametrize(
    ("backend", "flag", "guesses"),
    [
        ("native", [], True),
        ("native", ["--no-prompt-lookup"], False),
        ("openvino", [], False),
        ("openvino", ["--prompt-lookup"], True),
    ],
)
def test_prompt_lookup_is_the_default_where_it_changes_no_bit(command, byte_model, monkeypatch, backend, flag, guesses):
    loaded = []
    monkeypatch.setattr("tokenseam.llm.LLM", lambda **options: loaded.append(LLM(**options)) or loaded[0])
    options = ["--allowed-token-ids", 97, "--max-tokens", 8, "--backend", backend, *flag]
    assert command("generate", byte_model, "aaaa", *options).out.strip() == "a" * 8
    assert (loaded[0].stats.accepted_tokens > 0) == guesses


def test_the_default_of_prompt_lookup_gives_way_to_beams_and_to_a_draft_model(byte_model):
    beams = SamplingParams(num_beams=2, max_tokens=4)
    default, plain = LLM(byte_model, "native"), LLM(byte_model, "native", prompt_lookup=False)
    assert default.generate("aaaa", beams)[0].outputs == plain.generate("aaaa", beams)[0].outputs
    with pytest.raises(TokenseamError, match="num_beams cannot work with draft_model"):
        LLM(byte_model, "native", draft_model=byte_model).generate("aaaa", beams)


def test_token_healing(command, byte_model):
    options = ["--logit-bias", f"{LO}=100", "--max-tokens", 1]
    assert command("generate", byte_model, "hel", *options).out == "lo\n"
    assert command("generate", byte_model, "hel", *options, "--token-healing").out == "o\n"
