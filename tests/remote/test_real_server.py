"""In front of a real `tokenseam serve`: the library, the commands, and another server."""

import json
import subprocess
import sys

import pytest
from byte_model import write_byte_model, write_quiz
from remote.test_decoding import summary
from serving import Script, fake_pipeline, serve_model, serve_pipeline

from tokenseam import LLM, Codec, SamplingParams, StructuredOutputsParams
from tokenseam.cli import app
from tokenseam.pipeline import load_pipeline

HI = [{"role": "user", "content": "Hi <|end|>"}]


@pytest.fixture(scope="module")
def upstream(whole_model):
    with serve_model(whole_model, "--backend", "openvino", "--dtype", "float32", "--max-model-len", 257) as served:
        yield served


@pytest.fixture(scope="module")
def local(whole_model):
    return LLM(whole_model, "openvino", "float32", max_model_len=256)


@pytest.fixture(scope="module")
def remote(upstream, text_files):
    return LLM(text_files, upstream.url)


@pytest.mark.parametrize(
    "options",
    [
        {"logprobs": 3, "prompt_logprobs": 2},
        {"temperature": 0.9, "top_k": 40, "top_p": 0.9, "min_p": 0.01, "seed": -3},
        {"presence_penalty": 1, "frequency_penalty": 0.5, "repetition_penalty": 1.2},
        {"no_repeat_ngram_size": 1, "repetition_penalty": 1.3, "min_tokens": 9},
        {"allowed_token_ids": list(b"abc "), "bad_words": ["a", "cc"], "bad_words_match_inside": True, "logprobs": 1},
        {"allowed_token_ids": list(b"ab"), "stop": ["ab", "ba"]},
        {"structured_outputs": StructuredOutputsParams(regex="[a-d]{3}-[0-9]+"), "bad_words": ["1"]},
    ],
    ids=" ".join,
)
def test_generation_and_chat_equal_the_local_engines(remote, local, options):
    params = SamplingParams(**{"temperature": 0, "max_tokens": 24} | options)
    assert summary(remote.generate("Hello", params)[0]) == summary(local.generate("Hello", params)[0])
    (expected,) = local.chat(HI, params)
    assert summary(remote.chat(HI, params)[0]) == summary(expected)
    assert "".join(piece.outputs[0].text for piece in remote.chat_stream(HI, params)) == expected.outputs[0].text


def test_a_cached_prompt_is_counted(remote):
    params = SamplingParams(max_tokens=1)
    assert [remote.generate([200] * 20, params)[0].num_cached_tokens for _ in range(2)] == [0, 19]


def test_eval_gives_the_local_scores(upstream, text_files, whole_model, tmp_path, capsys):
    command = ["eval", text_files, "--backend", upstream.url, "--against", whole_model, "--against-dtype", "float32"]
    command += ["--against-backend", "openvino", "--max-model-len", 256, "--data", tmp_path, "--json"]
    rolling = {"output_type": "loglikelihood_rolling", "doc_to_text": "", "doc_to_target": "{{question * 12}}"}
    single = {"output_type": "loglikelihood", "doc_to_target": " {{choices[answer]}}"}
    for metric, task in (("bits_per_byte", rolling), ("perplexity", single)):
        metrics = [{"metric": metric}]
        file = write_quiz(tmp_path, doc_to_choice=None, metric_list=metrics, **task)
        app(list(map(str, [*command, "--tasks", file])), standalone_mode=False)
        runs = json.loads(capsys.readouterr().out)["runs"]
        assert [run["config"]["backend"] == "openvino" for run in runs] == [True, False]
        expected, ours = (run["results"]["quiz"][f"{metric},none"] for run in runs)
        assert ours == pytest.approx(expected, rel=1e-3)


def test_the_command_line(upstream, text_files, local):
    command = [sys.executable, "-m", "tokenseam", "generate", text_files, "Hello", "--backend", f"{upstream.url}/v1"]
    command += ["--backend-timeout", "100", "--temperature", "0", "--max-tokens", "9", "--json"]
    printed = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
    (expected,) = local.generate("Hello", SamplingParams(temperature=0, max_tokens=9))
    assert printed["outputs"][0]["token_ids"] == expected.outputs[0].token_ids


def test_serve_in_front(upstream, text_files, local):
    with serve_pipeline(load_pipeline(text_files, upstream.url), model_names=["front"]) as front:
        request = {"model": "front", "messages": HI, "temperature": 0, "max_tokens": 20}
        expected = local.chat(HI, SamplingParams(temperature=0, max_tokens=20))[0].outputs[0].text
        assert front.openai.chat.completions.create(**request).choices[0].message.content == expected
        chunks = front.openai.chat.completions.create(**request, stream=True)
        assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == expected

        echo = {"prompt": "Hello", "echo": True, "logprobs": 1, "max_tokens": 0}
        ours, theirs = (each.http.post("/v1/completions", json=echo).json()["choices"][0] for each in (front, upstream))
        assert ours["logprobs"]["token_logprobs"][1:] == pytest.approx(
            theirs["logprobs"]["token_logprobs"][1:], abs=1e-3
        )

        beams = front.http.post("/v1/completions", json={"prompt": "a", "use_beam_search": True, "n": 2})
        assert beams.status_code == 400 and "remote backend" in beams.text

        long = {"prompt": "a", "n": 16, "max_tokens": 250, "ignore_eos": True, "stream": True}
        with front.http.stream("POST", "/v1/completions", json=long) as response:
            next(response.iter_bytes())
        front.wait_until_idle()
        upstream.wait_until_idle()


def test_an_outage_is_not_put_down_to_the_front_servers_client(server, text_files):
    with serve_pipeline(load_pipeline(text_files, server.url)) as front:
        server.is_down = True
        failed = front.http.post("/v1/completions", json={"prompt": "a"})
        assert failed.status_code == 502 and server.url not in failed.text
        server.is_down = False
        assert front.http.post("/v1/completions", json={"prompt": "a"}).status_code == 200


def test_reasoning_is_spared_stops_and_grammars(tmp_path):
    template = (
        "{% for message in messages %}{{ '<|assistant|>' if message.role == 'assistant' else '<|user|>' }}"
        "{% if message.reasoning_content %}<think>{{ message.reasoning_content }}</think>{% endif %}"
        "{{ message.content }}<|end|>{% endfor %}{% if add_generation_prompt %}<|assistant|>{% endif %}"
    )
    codec = Codec.load(write_byte_model(tmp_path, template))
    with serve_pipeline(fake_pipeline(codec, Script(codec, "<think>Hm. Well</think>yes. Or no"))) as served:
        llm = LLM(tmp_path, served.url)
        for options in ({"stop": ["."]}, {"structured_outputs": StructuredOutputsParams(choice=["yes", "no"])}):
            (result,) = llm.chat(HI, SamplingParams(temperature=0, **options))
            assert result.outputs[0].text == "<think>Hm. Well</think>yes"
