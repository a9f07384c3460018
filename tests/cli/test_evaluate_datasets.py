"""`eval --dataset`: the loss, the KL divergence from a baseline, generated answers, and the gates on them."""

import json
import shutil
from collections import namedtuple

import numpy as np
import pytest
from byte_model import ASSISTANT, BOS, END, SIZE, TEMPLATE, USER, write_byte_model
from cli.conftest import samples_in
from fakes import random_model
from gguf_models import write_gguf_model
from remote.stand_in import StandIn
from safetensors.numpy import load_file, save_file
from server import tool_model
from serving import Script, fake_pipeline, serve_pipeline

from tokenseam import Codec

TURNS = [[f"What is {n} + {n}?", f"It is {2 * n}." * (1 + n % 3), *["Sure?", "Yes"] * (n % 2)] for n in range(12)]
# One row is longer than a step of the engine.
TURNS[4][1] = "A pause. " * 70
FLOAT32 = ["--dtype", "float32"]


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def as_chat(turns):
    return {"messages": [{"role": ("user", "assistant")[at % 2], "content": text} for at, text in enumerate(turns)]}


def by_hand(turns):
    """A chat's ids, and the positions of the answers' ids with their stop ids."""
    ids, learned = [BOS], []
    for at, text in enumerate(turns):
        start = len(ids) + 1
        ids += [(USER, ASSISTANT)[at % 2], *text.encode(), END]
        learned += range(start, len(ids)) if at % 2 else ()
    return ids, learned


@pytest.fixture(scope="module")
def chats(tmp_path_factory):
    return write_rows(tmp_path_factory.mktemp("data") / "chats.jsonl", map(as_chat, TURNS))


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """A source, and a copy with noise in its weights. Both often find the stop id likeliest."""
    folder, noise = tmp_path_factory.mktemp("models"), np.random.default_rng(0)
    for name, spread in (("source", 0), ("noisy", 0.01)):
        path = write_byte_model(folder / name) / "model.safetensors"
        tensors = load_file(path)
        tensors["lm_head.weight"][END] *= -8
        save_file({k: v + noise.normal(0, spread, v.shape).astype(np.float32) for k, v in tensors.items()}, path)
    return folder / "source", folder / "noisy"


@pytest.fixture(scope="module")
def reference(models):
    """Each model's log-probabilities of every id in place of each learned token, from transformers, and the tokens."""
    import torch
    from transformers import AutoModelForCausalLM

    rows = list(map(by_hand, TURNS))
    with torch.inference_mode():
        logits = [
            torch.cat([model(torch.tensor([ids])).logits[0, np.subtract(learned, 1)] for ids, learned in rows])
            for model in (AutoModelForCausalLM.from_pretrained(each, dtype=torch.float32) for each in models)
        ]
    before, after = (each.double().log_softmax(1).numpy() for each in logits)
    return before, after, np.array([ids[at] for ids, learned in rows for at in learned])


def scores(run):
    (task,) = run["results"].values()
    return {key.removesuffix(",none"): value for key, value in task.items()}


def divergence(printed, at=0):
    (found,) = printed["comparisons"][at]["divergences"]
    return found


@pytest.mark.parametrize("backend", ["native", "openvino", "torch", "llamacpp"])
def test_every_figure_is_that_of_a_plain_computation(results, models, chats, reference, backend, tmp_path):
    model = write_gguf_model(models[1], tmp_path / "noisy.gguf") if backend == "llamacpp" else models[1]
    printed = results(model, "--against", models[0], "--dataset", chats, "--backend", backend, *FLOAT32)
    before, after, tokens = reference
    for run, logprobs in zip(printed["runs"], (before, after), strict=True):
        loss = -logprobs[range(len(tokens)), tokens].mean()
        assert [scores(run)["loss"], scores(run)["perplexity"]] == pytest.approx([loss, np.exp(loss)], rel=1e-4)
        assert 0 < scores(run)["stop_rate"] == (logprobs.argmax(1)[tokens == END] == END).mean() < 1
    expected, found = (np.exp(before) * (before - after)).sum(1), divergence(printed)
    assert (found["tokens"], found["documents"], found["unpaired_documents"]) == (len(tokens), len(TURNS), 0)
    assert found["kl_divergence"] == pytest.approx(expected.mean(), rel=2e-4)
    percentiles = [found["kl_divergence_median"], found["kl_divergence_p99"]]
    assert percentiles == pytest.approx(np.percentile(expected, [50, 99]), rel=3e-3)
    assert 0.5 < found["top1_agreement"] == (before.argmax(1) == after.argmax(1)).mean() < 1
    for name in ("kl_divergence", "top1_agreement"):
        assert found[f"{name}_interval"][0] < found[name] < found[f"{name}_interval"][1]

    worst, table = expected.argmax(), Codec.load(models[0]).table
    passage = found["passages"][0]
    peak = max(passage["tokens"], key=lambda token: token["kl_divergence"])
    picks = tokens[worst], before[worst].argmax(), after[worst].argmax()
    assert [peak["text"], peak["baseline_best"], peak["best"]] == list(map(table.text_of, picks))
    figures = [expected[worst], before[worst, tokens[worst]], after[worst, tokens[worst]]]
    assert [peak["kl_divergence"], peak["baseline_logprob"], peak["logprob"]] == pytest.approx(figures, rel=3e-3)
    text = Codec.load(models[0]).decode(by_hand(TURNS[passage["line"] - 1])[0])
    assert passage["before"] + "".join(token["text"] for token in passage["tokens"]) in text


@pytest.mark.parametrize("backend", ["native", "torch"])
def test_a_model_against_itself_gives_exactly_0_and_1(results, models, chats, backend):
    printed = results(models[0], "--against", models[0], "--dataset", chats, "--backend", backend)
    found = divergence(printed)
    assert [found[f"kl_divergence{name}"] for name in ("", "_median", "_p99", "_interval")] == [0, 0, 0, [0, 0]]
    assert (found["top1_agreement"], found["passages"]) == (1, [])
    assert {change["verdict"] for change in printed["comparisons"][0]["changes"]} == {"identical"}


def test_several_models_share_one_run_of_the_baseline(command, models, chats, tmp_path):
    gguf = write_gguf_model(models[0], tmp_path / "f32.gguf")
    status, out, err = command(
        "eval", models[1], gguf, "--against", models[0], "--dataset", chats, *FLOAT32, "--output", tmp_path / "out"
    )
    assert status == 0, err
    assert err.count("Scoring chats: 100%") == 3
    printed = json.loads((tmp_path / "out" / "results.json").read_text())
    assert [run["config"]["model"] for run in printed["runs"]] == ["source", "noisy", "f32.gguf"]
    files = [*(model / "model.safetensors" for model in models), gguf]
    assert [run["size_bytes"] for run in printed["runs"]] == [file.stat().st_size for file in files]
    assert all(run["tokens_per_second"] > 0 for run in printed["runs"])
    assert divergence(printed, 1)["kl_divergence"] < 1e-5 < divergence(printed, 0)["kl_divergence"]
    assert out.startswith("2 models against source\n")
    assert all(words in out for words in ("KL mean", "100.00%", "| - verdict", "| documents", "whole vocabulary"))


def test_a_folder_is_a_baseline_when_its_model_is_gone(command, results, models, chats, tmp_path):
    asked = ["--dataset", chats, "--generate", "--max-tokens", 3, *FLOAT32]
    source = shutil.copytree(models[0], tmp_path / "source")
    together = results(models[1], "--against", source, *asked)
    results(source, *asked, "--output", tmp_path / "first")
    shutil.rmtree(source)
    moved = (tmp_path / "first").rename(tmp_path / "moved")
    # The second time, the folder holds a comparison, whose baseline counts.
    for _ in range(2):
        later = results(models[1], "--against", moved, *asked, "--output", moved)
        assert later["comparisons"][0] | {"label": ""} == together["comparisons"][0] | {"label": ""}
        assert later["runs"][0]["intervals"] == together["runs"][0]["intervals"]

    other = write_rows(tmp_path / "chats.jsonl", map(as_chat, TURNS[::-1]))
    assert command("eval", models[1], "--against", moved, *asked[2:], "--dataset", other).refused("other rows")
    (file,) = (moved / "distributions").iterdir()
    whole = file.read_bytes()
    for damaged in (whole[:-100], whole[:-100] + bytes(100), whole[:20]):
        file.write_bytes(damaged)
        status, _, err = command("eval", models[1], "--against", moved, *asked)
        assert (status, "cut short or damaged" in err) == (2, True)
    file.unlink()
    assert command("eval", models[1], "--against", moved, *asked).refused("--no-kl")
    assert results(models[1], "--against", moved, *asked, "--no-kl")["comparisons"][0]["divergences"] == []


def test_a_run_goes_on_from_what_its_folder_still_holds(results, models, chats, tmp_path):
    def run(*options, baseline=models[0]):
        printed = results(models[1], "--against", baseline, "--dataset", chats, "--output", tmp_path, *options)
        return [each["requests"]["chats"]["reused"] for each in printed["runs"]], divergence(printed)

    assert run("--limit", 5)[0] == [0, 0]
    reused, expected = run()
    assert reused == [5, 5]
    assert expected == divergence(results(models[1], "--against", models[0], "--dataset", chats))
    (file,) = (tmp_path / "distributions").iterdir()
    whole = file.read_bytes()
    file.write_bytes(whole[:-1])
    assert run() == ([11, 12], expected)
    assert file.read_bytes() == whole
    # Another baseline's divergences are not these, and its file takes this one's place.
    assert run(baseline=models[1])[1]["kl_divergence"] == 0
    assert [each != file for each in (tmp_path / "distributions").iterdir()] == [True]


def test_a_row_longer_than_the_window_is_scored_once_and_counted(results, models, tmp_path):
    text = "The quick brown fox jumps over the dog. " * 3
    file = write_rows(tmp_path / "texts.jsonl", [{"text": text}, {"text": "Short."}])
    printed = results(models[1], "--against", models[0], "--dataset", file, "--max-model-len", 32)
    whole = results(models[0], "--dataset", file)
    assert divergence(printed)["tokens"] == scores(whole)["tokens"] >= len(text) + 6
    assert [run["requests"]["texts"]["cut"] for run in (*printed["runs"], whole)] == [1, 1, 0]
    assert "stop_rate" not in scores(whole)


def test_other_prompts_are_compared_and_other_learned_ids_are_left_out(command, results, models, tmp_path):
    file = write_rows(tmp_path / "chats.jsonl", [as_chat(["Hi", answer]) for answer in ("Hello", "Hey", "Yes")])
    model = shutil.copytree(models[0], tmp_path / "export")
    (model / "chat_template.jinja").write_text("Note. " + TEMPLATE)
    vocabulary = json.loads((model / "tokenizer.json").read_text())
    vocabulary["model"]["merges"] = []
    (model / "tokenizer.json").write_text(json.dumps(vocabulary))
    _, out, _ = command("eval", model, "--against", models[0], "--dataset", file)
    assert "1 of 3 rows of chats are left out" in out
    assert "differ from the baseline's in 3 of 3 requests" in out
    assert divergence(results(model, "--against", models[0], "--dataset", file))["tokens"] == 8

    (model / "tokenizer.json").write_text(json.dumps(vocabulary).replace('"lo":', '"la":'))
    status, out, err = command(
        "eval", model, "--against", models[0], "--dataset", file, "--fail-over", "kl_divergence=1"
    )
    assert (status, "there is no KL divergence" in out, "has no kl_divergence" in err) == (2, True, True)


def test_generated_answers_are_matched_and_those_cut_are_counted(command, tmp_path):
    """The model's head is made to spell "Hi" after the assistant's marker, and then to stop."""
    path = write_byte_model(tmp_path / "model") / "model.safetensors"
    tensors = {k: v * 0 if k.endswith(("o_proj.weight", "down_proj.weight")) else v for k, v in load_file(path).items()}
    for last, following in ((ASSISTANT, ord("H")), (ord("H"), ord("i")), (ord("i"), END)):
        tensors["lm_head.weight"][following] = 3 * tensors["model.embed_tokens.weight"][last]
    save_file(tensors, path)
    (file := tmp_path / "qa.csv").write_text("question,answer\nA?,Hi\nB?,hi!\nC?,Ho\nD?,Hi\n")

    def run(*options):
        status, out, err = command("eval", path.parent, "--dataset", file, "--generate", "--output", tmp_path, *options)
        assert status == 0, err
        found = scores(json.loads((tmp_path / "results.json").read_text()))
        return [found[name] for name in ("exact_match", "normalized_match", "cut_rate", "stop_rate")], out

    assert run()[0] == [0.5, 0.75, 0, 0.5]
    first = samples_in(tmp_path)[0]
    assert (first["filtered_resps"], first["target"], first["finish_reasons"]) == (["Hi"], "Hi", ["stop"])
    assert first["token_ids"][-1]["context"] == [BOS, USER, *b"A?", END, ASSISTANT]
    figures, out = run("--max-tokens", 2)
    assert figures == [0, 0, 1, 0.5]
    assert "4 of 4 generated answers reached the most tokens allowed" in out
    run("--system-instruction", "Hush.")
    assert samples_in(tmp_path)[0]["arguments"][0][0].startswith("<s><|system|>Hush.<|end|><|user|>A?")


def test_a_generated_call_is_matched_by_its_name_and_arguments(results, tmp_path):
    model = write_byte_model(tmp_path / "model", tool_model.TEMPLATE, max_position_embeddings=2048)
    tools = [{"type": "function", "function": {"name": name, "parameters": {"type": "object"}}} for name in "fg"]
    calls = [("f", {"a": 1, "b": "é"}), ("f", {"b": "é", "a": 1}), ("f", {"a": 2, "b": "é"}), ("g", {"a": 1, "b": "é"})]
    answers = [
        {"role": "assistant", "tool_calls": [{"type": "function", "function": {"name": name, "arguments": arguments}}]}
        for name, arguments in calls
    ]
    rows = [{"messages": [*tool_model.QUESTION, answer], "tools": tools} for answer in answers]
    codec, file = Codec.load(model), write_rows(tmp_path / "calls.jsonl", rows)
    script = Script(codec, '<tool_call>{"name": "f", "arguments": {"a":1,"b":"\\u00e9"}}</tool_call>')
    with serve_pipeline(fake_pipeline(codec, script)) as served:
        printed = results(model, "--dataset", file, "--generate", "--backend", served.url, "--log-samples")
    assert [each["exact_match"] for each in printed["samples"]["calls"]] == [1, 1, 0, 0]


@pytest.mark.parametrize("backend", ["native", "torch"])
def test_a_recurrent_model_has_the_loss_of_a_plain_computation(results, chats, backend, tmp_path):
    import torch
    from architectures import save_random

    model = write_byte_model(tmp_path / "model")
    settings = {"vocab_size": SIZE, "bos_token_id": BOS, "eos_token_id": END, "max_position_embeddings": 1024}
    reference, losses = save_random(model, "qwen3_5", **settings), []
    with torch.inference_mode():
        for ids, learned in map(by_hand, TURNS):
            logprobs = reference(torch.tensor([ids])).logits[0].log_softmax(1)
            losses += [-float(logprobs[at - 1, ids[at]]) for at in learned]
    printed = results(model, "--against", model, "--dataset", chats, "--backend", backend, *FLOAT32)
    assert scores(printed["runs"][1])["loss"] == pytest.approx(np.mean(losses), rel=1e-4)
    assert divergence(printed)["kl_divergence"] == 0


def test_a_server_gives_the_loss_and_no_divergence(command, results, models, chats):
    logits_of = random_model(SIZE)

    def often_stopping(ids):
        return logits_of(ids) + 50 * (np.arange(SIZE) == END) * (len(ids) % 3 == 0)

    server = StandIn(Codec.load(models[0]), often_stopping)
    try:
        asked = [models[0], "--dataset", chats, "--limit", 4, "--backend", server.url]
        found = scores(results(*asked))
        assert command("eval", *asked, "--backend", "native").refused("which a server does not give")
        assert results(*asked, "--backend", "native", "--no-kl")["comparisons"][0]["requests_with_other_ids"] == 0
    finally:
        server.stop()
    rows = [(often_stopping(ids[:at]), ids[at]) for ids, learned in map(by_hand, TURNS[:4]) for at in learned]
    assert found["loss"] == pytest.approx(np.mean([np.logaddexp.reduce(row) - row[token] for row, token in rows]))
    assert 0 < found["stop_rate"] == np.mean([row.argmax() == END for row, token in rows if token == END]) < 1


def test_floors_and_ceilings_judge_every_model_but_the_one_against(command, results, models, chats):
    asked = [models[1], "--against", models[0], "--dataset", chats, "--limit", 3]
    printed = results(*asked)
    loss, kl = scores(printed["runs"][1])["loss"], divergence(printed)["kl_divergence"]

    def gate(*options):
        status, _, err = command("eval", *asked, *options)
        return status, err.count("failed: chats")

    assert gate(
        "--fail-over", f"loss={loss}", "--fail-under", f"chats:loss={loss}", "--fail-over", f"kl_divergence={kl}"
    ) == (0, 0)
    assert gate("--fail-over", f"kl_divergence={kl * 0.99}", "--fail-under", "top1_agreement=1.1") == (1, 2)
    assert (
        command("eval", models[1], "--dataset", chats, "--limit", 3, "--fail-over", f"loss={loss - 0.01}").status == 1
    )


def test_distributions_that_the_disk_cannot_hold_are_refused_before_any_work(command, models, chats, monkeypatch):
    monkeypatch.setattr("shutil.disk_usage", lambda path: namedtuple("Usage", "free")(1000))
    assert command("eval", models[1], "--against", models[0], "--dataset", chats).refused("lower --limit")


@pytest.mark.parametrize("lacking", ["disk", "allowance"])
def test_a_lone_model_keeps_large_distributions_only_if_asked(command, models, chats, monkeypatch, tmp_path, lacking):
    """They take 0.4 MB here."""
    module, out = "tokenseam.evaluation.execution.distribution_folder", tmp_path / "out"
    monkeypatch.setattr(f"{module}._MENTIONED_BYTES", 1000)
    if lacking == "disk":
        monkeypatch.setattr("shutil.disk_usage", lambda path: namedtuple("Usage", "free")(600_000))
    else:
        monkeypatch.setattr(f"{module}.MOST_BYTES_UNASKED", 1000)
    status, _, err = command("eval", models[0], "--dataset", chats, "--output", out)
    assert (status, "keeps none. Add --kl" in err, list(out.rglob("*.logits"))) == (0, True, [])
    assert command("eval", models[1], "--dataset", chats, "--against", out).refused("again with --kl")
    _, _, err = command("eval", models[0], "--dataset", chats, "--output", out, "--kl")
    assert err.index("for a later --against") < err.index("Scoring chats")
    assert command("eval", models[1], "--dataset", chats, "--against", out).status == 0


def test_distributions_that_a_killed_run_rewrote_are_refused(command, results, models, chats, tmp_path):
    asked = ["--dataset", chats, "--limit", 2]
    results(models[0], *asked, "--output", tmp_path)
    written = {name: (tmp_path / name).read_bytes() for name in ("results.json", "samples.jsonl")}

    def killed_before_its_results(*options):
        results(models[0], "--dataset", chats, *options, "--output", tmp_path)
        for name, data in written.items():
            (tmp_path / name).write_bytes(data)

    killed_before_its_results("--limit", 3)
    assert divergence(results(models[0], *asked, "--against", tmp_path))["kl_divergence"] == 0
    killed_before_its_results("--limit", 2, "--system-instruction", "Hush.")
    assert command("eval", models[0], *asked, "--against", tmp_path).refused("is not of the run")


@pytest.mark.parametrize(
    ("row", "options", "cause"),
    [
        ({"text": "Plain."}, ["--generate"], "line 2 is plain text"),
        ({"text": "Plain."}, ["--system-instruction", "Hush."], "line 2 is tokenized, is no chat"),
        ({"prompt": "No answer"}, [], "line 2"),
        ({"input_ids": [1, 2], "labels": [-100, -100]}, [], "line 2"),
        ({"input_ids": [1, SIZE]}, [], "line 2"),
        (None, ["--kl"], "nowhere to write"),
        (None, ["--max-tokens", 5], "applies to --generate"),
        (None, ["--num-fewshot", 1], "no examples"),
        (None, ["--pair-encoding", "separate"], "as in training"),
        (None, ["--fail-over", "los=1"], "use one of loss"),
        (None, ["--fail-over", "other:loss=1"], "use one of rows"),
        (None, ["--fail-under", "loss"], "METRIC=NUMBER"),
        (None, ["--fail-over", "kl_divergence=1"], "needs --dataset and --against"),
        (None, ["--dtype", "float32", "--dtype", "int8", "--workers", 2], "which workers do not give"),
    ],
)
def test_a_wrong_row_or_call_is_refused_before_any_work(command, models, tmp_path, row, options, cause):
    file = write_rows(tmp_path / "rows.jsonl", [as_chat(TURNS[0]), *([row] if row else [])])
    assert command("eval", models[0], "--dataset", file, *options).refused(cause)
