"""`tokenseam serve` as a process over a real runtime: its flags, stock lm-eval, Baichuan's vocabulary and SIGTERM."""

import json
import os
import shutil
import socket
import ssl
import subprocess
import sys

import httpx
import pytest
from byte_model import QUESTIONS, write_quiz
from sentencepiece import SentencePieceProcessor
from serving import serve_model
from tiny_model import write_tiny_llama

from tokenseam import TokenseamError
from tokenseam.cli import app


def test_vllms_flags_and_a_drain_on_sigterm(byte_folder):
    flags = ["--model", byte_folder, "--served-model-name", "tiny", "--api-key", "secret", "--max-model-len", 1024]
    flags += ["--dtype", "float32", "--tokenizer", byte_folder, "--max-num-seqs", 2, "--trust-remote-code"]
    with serve_model(*flags, "--allowed-origins", '["http://Localhost:3000/"]') as served:
        assert served.url.startswith("http://127.0.0.1:")
        refused = served.http.get("/v1/models", headers={"origin": "http://localhost:3000"})
        assert (refused.status_code, refused.headers["access-control-allow-origin"]) == (401, "http://localhost:3000")
        client = served.openai.with_options(api_key="secret")
        assert [(model.id, model.max_model_len) for model in client.models.list()] == [("tiny", 1024)]

        stream = client.completions.create(
            model="tiny",
            prompt="a",
            n=4,
            max_tokens=500,
            stream=True,
            stream_options={"include_usage": True},
            extra_body={"ignore_eos": True},
        )
        served.process.terminate()
        assert list(stream)[-1].usage.completion_tokens == 2000
        assert served.process.wait() == 0


@pytest.fixture
def certificate(tmp_path):
    """Makes a self-signed certificate for the loopback address, and gives the flags that name it."""
    if not shutil.which("openssl"):
        pytest.skip("openssl is not installed")

    def make(*protection):
        files = tmp_path / "cert.pem", tmp_path / "key.pem"
        command = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -subj /CN=test -addext"
        arguments = ["subjectAltName=IP:127.0.0.1", "-out", files[0], "-keyout", files[1], *protection]
        subprocess.run([*command.split(), *arguments], check=True, capture_output=True)
        return ["--ssl-certfile", str(files[0]), "--ssl-keyfile", str(files[1])]

    return make


def test_a_config_file_with_tls_default_sampling_and_the_log(byte_folder, certificate, tmp_path):
    tls = certificate("-nodes")
    settings = {
        "model": str(byte_folder),
        "served-model-name": ["a", "b"],
        "enable-auto-tool-choice": True,
        "override-generation-config": {"temperature": 0, "frequency_penalty": 2, "max_new_tokens": 24},
    }
    (config := tmp_path / "serve.yaml").write_text(json.dumps(settings))
    with serve_model("--config", config, "--max-model-len", "1k", *tls) as served:
        assert served.url.startswith("https://127.0.0.1:")
        with httpx.Client(
            base_url=served.url, verify=ssl.create_default_context(cafile=tls[1]), trust_env=False
        ) as http:

            def ids(**fields):
                body = {"model": "b", "prompt": "a", "max_tokens": 99, "ignore_eos": True, "return_token_ids": True}
                return http.post("/v1/completions", json=body | fields).json()["choices"][0]["token_ids"]

            assert len(ids()) == 24
            assert ids() == ids(temperature=0, frequency_penalty=2) != ids(frequency_penalty=0)
            assert ids() != ids(temperature=2, seed=0)
        served.process.terminate()
        assert served.process.wait() == 0
        said = served.log.read_text()
    assert "--enable-auto-tool-choice is not needed" in said
    assert said.count("path=/v1/completions status=200 prompt_tokens=2 ") == 6


def test_neutral_sampling_in_place_of_the_models_and_a_quiet_log(byte_folder, tmp_path):
    model = shutil.copytree(byte_folder, tmp_path / "greedy")
    (model / "generation_config.json").write_text('{"do_sample": false}')
    with serve_model(model, "--generation-config", "vllm", "--log-level", "warning") as served:
        reply = served.openai.completions.create(model=str(model), prompt="a", n=8, seed=0)
        assert len({choice.text for choice in reply.choices}) > 1
        served.process.terminate()
        served.process.wait()
        assert "status=" not in served.log.read_text()


def test_a_key_with_a_password_is_refused_without_a_prompt(certificate):
    with pytest.raises(TokenseamError, match="has a password"):
        app(["serve", "m", *certificate("-passout", "pass:secret")], standalone_mode=False)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ([], "name the model once"),
        (["a", "--model", "b"], "name the model once"),
        (["a", "--api-key", ""], "--api-key is empty"),
        (["a", "--allowed-origins", "[http://localhost]"], "not a JSON list"),
        (["a", "--allowed-origins", "http://localhost, localhost:3000"], "holds 'localhost:3000'"),
    ],
)
def test_wrong_calls(arguments, cause):
    with pytest.raises(TokenseamError, match=cause):
        app(["serve", *arguments], standalone_mode=False)


def test_a_taken_port_is_reported_before_the_model_is_looked_for(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken, pytest.raises(TokenseamError, match="pick another"):
        app(["serve", str(tmp_path), "--port", str(taken.getsockname()[1])], standalone_mode=False)


def test_stock_lm_eval_gets_the_scores_of_tokenseam_eval_and_shares_prefixes(byte_folder, tmp_path, capsys):
    # Perplexity, unlike accuracy, moves with every score. lm-eval asks the server's tokenizer for no BOS.
    preamble = "These are easy questions about nature. " * 4
    task = write_quiz(
        tmp_path,
        dataset_path=str(tmp_path / "example" / "quiz"),
        description=preamble,
        output_type="loglikelihood",
        doc_to_choice=None,
        doc_to_target=" {{choices[answer]}}",
        metric_list=[{"metric": "perplexity", "aggregation": "perplexity", "higher_is_better": False}],
    )
    model = shutil.copytree(byte_folder, tmp_path / "model")
    vocabulary = model / "tokenizer.json"
    vocabulary.write_text(json.dumps(json.loads(vocabulary.read_text()) | {"post_processor": None}))

    app(["eval", str(model), "--dtype", "float32", "--tasks", str(task), "--json"], standalone_mode=False)
    ours = json.loads(capsys.readouterr().out)
    with serve_model(model, "--dtype", "float32") as served:
        options = f"model={model},base_url={served.url}/v1/completions,tokenizer_backend=remote,num_concurrent=3"
        command = [sys.executable, "-m", "lm_eval", "--model", "local-completions", "--model_args", options]
        command += ["--tasks", task, "--output_path", tmp_path / "peer.json"]
        subprocess.run(command, check=True, env=os.environ | {"no_proxy": "127.0.0.1"})
        metrics = served.metrics()
    theirs = json.loads(next(tmp_path.glob("peer*.json")).read_text())
    assert theirs["results"]["quiz"]["perplexity,none"] == pytest.approx(
        ours["results"]["quiz"]["perplexity,none"], rel=0.002
    )
    # Where a prompt parts from a cached one, the last token that they share runs again to score the next.
    repeats = len(QUESTIONS) - 1
    assert metrics["computed_tokens_total"] <= metrics["prompt_tokens_total"] - repeats * len(preamble)


@pytest.fixture(scope="module")
def baichuan(shared, tmp_path_factory):
    folder = tmp_path_factory.mktemp("baichuan")
    for file in (shared / "tokenizers" / "baichuan2-13b-chat").iterdir():
        shutil.copyfile(file, folder / file.name)
    return write_tiny_llama(folder, 125696)


POEM = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": "hi"},
    {"role": "assistant", "content": "Hello!"},
    {"role": "user", "content": "写一首诗"},
]


def prompt_ids(served, model, messages):
    fields = {"return_token_ids": True}
    reply = served.openai.chat.completions.create(model=str(model), messages=messages, max_tokens=1, extra_body=fields)
    assert served.http.post("/tokenize", json={"messages": messages}).json()["tokens"] == reply.prompt_token_ids
    return reply.prompt_token_ids


def test_baichuan_chats_need_no_flag(baichuan):
    with serve_model(baichuan) as served:
        assert prompt_ids(served, baichuan, POEM[1:2]) == [195, 6508, 196]
        expected = [6363, 9116, 72, 195, 6508, 196, 23160, 73, 195, 93041, 15646, 93392, 196]
        assert prompt_ids(served, baichuan, POEM) == expected
        assert prompt_ids(served, baichuan, [{"role": "user", "content": "a<reserved_107>b"}]).count(196) == 1


@pytest.mark.parametrize(
    ("file", "text"),
    [
        (
            "template_baichuan.jinja",
            "Be brief.<reserved_106>hi<reserved_107>Hello!<reserved_106>写一首诗<reserved_107>",
        ),
        (
            "template_baichuan.old-2024-01.jinja",
            "Be brief.\n\n<reserved_106>\nhi\n\n<reserved_107>\nHello!\n\n<reserved_106>\n写一首诗<reserved_107>\n",
        ),
    ],
    ids=["current", "old"],
)
def test_a_baichuan_template_is_rendered_as_it_is_written(baichuan, shared, file, text):
    with serve_model(baichuan, "--chat-template", shared / "templates" / file) as served:
        ids = prompt_ids(served, baichuan, POEM)
    assert ids == SentencePieceProcessor(str(baichuan / "tokenizer.model")).encode(text)
