import socket
from dataclasses import replace
from types import SimpleNamespace

import psutil
import pytest

from tokenseam import LLM, SamplingParams, TokenseamError
from tokenseam.evaluation.execution.ray_workers import _plan, ray_model, split_by_prefix
from tokenseam.evaluation.execution.request_runner import DocumentKey, RequestRunner
from tokenseam.evaluation.execution.work import EncodedRequest, compact, local_model
from tokenseam.evaluation.run import grade
from tokenseam.evaluation.settings import EvalSettings
from tokenseam.evaluation.suites.question_suite import QuestionSuite
from tokenseam.model_options import ModelOptions


def test_shares_end_between_subtrees():
    sizes = [7, 6, 9, 30, 2]
    work = [EncodedRequest(compact([tree, tree, leaf])) for tree, size in enumerate(sizes) for leaf in range(size)]
    shares = list(split_by_prefix(work, 10))
    assert [len(share) for share in shares] == [7, 6, 9, 10, 10, 10, 2]
    assert [index for share in shares for index in share] == list(range(len(work)))
    assert [len(share) for share in split_by_prefix(work[:2], 1)] == [1, 1]
    assert list(split_by_prefix([], 0)) == []


def plan(machines, count, **options):
    nodes = [{"Alive": True, "Resources": each} for each in machines]
    return _plan(SimpleNamespace(nodes=lambda: nodes), count, ModelOptions("model", **options))


def test_each_worker_gets_a_gpu_or_its_part_of_the_cores():
    gpus = [{"CPU": 16, "GPU": 4}, {"CPU": 8, "GPU": 2}, {"CPU": 2}]
    assert plan(gpus, None) == (6, {"num_cpus": 4, "num_gpus": 1})
    assert plan(gpus, 3, backend="openvino") == (3, {"num_cpus": 8, "num_gpus": 0})
    assert plan([{"CPU": 8}, {"CPU": 8}, {}], None) == (2, {"num_cpus": 8, "num_gpus": 0})
    with pytest.raises(TokenseamError, match="room for 6 workers with a GPU each, not 7"):
        plan(gpus, 7)
    with pytest.raises(TokenseamError, match="room for 2 workers"):
        plan([{"CPU": 8}], 3, threads=4)


def test_an_address_where_nothing_listens_is_refused(byte_folder):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        for address in (f"127.0.0.1:{deaf.getsockname()[1]}", "127.0.0.1"):
            options = ModelOptions(byte_folder)
            with pytest.raises(TokenseamError, match="cannot reach Ray"), ray_model(options, 1, address):
                pass


def test_two_workers_give_the_local_results_though_one_is_killed(byte_folder, example, caplog):
    settings = EvalSettings()
    prompts = [(DocumentKey("task", n), f"{n} is", SamplingParams(seed=n, max_tokens=4)) for n in range(4)]

    def answers(model):
        runner = RequestRunner(model, keep_samples=True, progress=False)
        return grade([QuestionSuite(example, settings)], runner, settings), runner.generate(prompts)

    earlier = psutil.Process().children(recursive=True)
    with ray_model(ModelOptions(byte_folder, dtype="float32", threads=1), 2, None) as model:
        started = {
            each: " ".join(each.cmdline())
            for each in psutil.Process().children(recursive=True)
            if each not in earlier and each.status() != psutil.STATUS_ZOMBIE
        }
        workers = [each for each, command in started.items() if command.startswith("ray::_Worker")]
        assert len(workers) == 2
        ends = [end for each in started for link in each.net_connections() for end in (link.laddr, link.raddr) if end]
        assert {"127.0.0.1"} <= {end.ip.removeprefix("::ffff:") for end in ends} <= {"127.0.0.1", "::1"}
        assert {each.environ()["RAY_USAGE_STATS_ENABLED"] for each in started if each.name() == "raylet"} == {"0"}
        assert not any("dashboard.py" in command for command in started.values())

        def answer_and_kill(work, on_progress):
            for answer in model.answer(work, on_progress):
                if len(workers) == 2:
                    workers.pop().kill()
                yield answer

        spread, texts = answers(replace(model, answer=answer_and_kill))

    assert caplog.text.count("a worker was lost") == 1
    local, local_texts = answers(local_model(LLM(byte_folder, dtype="float32")))
    assert (spread.results["results"], texts) == (local.results["results"], local_texts)
    ours, expected = ([each.logprob for sent in run.records.values() for each in sent] for run in (spread, local))
    assert ours == pytest.approx(expected, abs=0.002)
