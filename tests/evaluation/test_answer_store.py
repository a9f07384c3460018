import json
import shutil
import sqlite3
from contextlib import closing
from datetime import date

import pytest
from byte_model import SIZE
from fakes import random_model
from remote.stand_in import StandIn

from tokenseam import Codec, SamplingParams, TokenseamError
from tokenseam.evaluation.execution.answer_store import FILE, AnswerStore, first_date, open_database, weights_stamp
from tokenseam.evaluation.execution.work import EncodedRequest, compact
from tokenseam.evaluation.run import evaluate
from tokenseam.evaluation.run_specs import expand_specs
from tokenseam.evaluation.settings import EvalSettings
from tokenseam.evaluation.suites.question_suite import QuestionSuite

# As users have it on disk, so it is never edited.
VERSION_1 = """
PRAGMA user_version=1;
CREATE TABLE answers (key BLOB PRIMARY KEY, answer TEXT) WITHOUT ROWID;
INSERT INTO answers VALUES (
    X'e44ab9a21e94db440aaa3d7aac3178c5ab842dc4d3a872d00b56613c74746908', '[[-0.5, true], [-Infinity, false]]'
);
CREATE TABLE settings (name TEXT PRIMARY KEY, value TEXT);
INSERT INTO settings VALUES ('date', '2025-01-31');
"""


def test_a_journal_of_version_1_is_read(tmp_path):
    with closing(sqlite3.connect(tmp_path / "requests.sqlite")) as database:
        database.executescript(VERSION_1)
    work = EncodedRequest(compact([1, 2]), (compact([3]), compact([4, 5])))
    with open_database(tmp_path) as database:
        assert AnswerStore(database, {"backend": "openvino"}).find(work) == [[-0.5, True], [float("-inf"), False]]
        assert first_date(database, date.today()) == date(2025, 1, 31)


def test_a_later_option_changes_a_generations_key_only_when_it_is_set(tmp_path):
    key = bytes.fromhex("e27454122d2bdd006f77cf1713d81fec9ea2885e58a92e15f23ca772de447659")
    with open_database(tmp_path) as database:
        database.execute("INSERT INTO answers VALUES (?, ?)", [key, '["a", [3]]'])
        for heals, answer in ((False, ["a", [3]]), (True, None)):
            work = EncodedRequest(compact([1, 2]), params=SamplingParams(max_tokens=5, stop="x", token_healing=heals))
            assert AnswerStore(database, {}).find(work) == answer


def test_the_same_ids_cut_elsewhere_are_other_work(tmp_path):
    with open_database(tmp_path) as database:
        store = AnswerStore(database, {})
        store.keep(EncodedRequest(compact([1, 2]), (compact([3]),)), [[float("-inf"), False]])
        assert store.find(EncodedRequest(compact([1, 2]), (compact([3]),))) == [[float("-inf"), False]]
        assert store.find(EncodedRequest(compact([1]), (compact([2, 3]),))) is None


def test_a_folder_that_is_in_use_or_damaged_is_refused(tmp_path):
    with open_database(tmp_path), pytest.raises(TokenseamError, match="another run"), open_database(tmp_path):
        pass
    database = sqlite3.connect(tmp_path / FILE)
    database.execute("PRAGMA user_version=99")
    database.close()
    with pytest.raises(TokenseamError, match=r"format version 99.*upgrade tokenseam"), open_database(tmp_path):
        pass
    (tmp_path / FILE).write_text("Not a database. " * 100)
    with pytest.raises(TokenseamError, match="delete it to start afresh"), open_database(tmp_path):
        pass


@pytest.mark.parametrize("filler", [b"", bytes(20), b"\xff" * 20])
@pytest.mark.parametrize("lost", [b"[[-0.5, true]]", b"2025-01-31"])
def test_a_journal_that_is_cut_short_or_overwritten_is_called_damaged(tmp_path, lost, filler):
    work = EncodedRequest(compact([1]), (compact([2]),))

    def use():
        with open_database(tmp_path) as database:
            first_date(database, date(2025, 1, 31))
            store = AnswerStore(database, {})
            return store.find(work) or store.keep(work, [[-0.5, True]])

    assert [use(), use()] == [None, [[-0.5, True]]]
    whole = (tmp_path / FILE).read_bytes()
    (tmp_path / FILE).write_bytes(whole.replace(lost, filler[: len(lost)]) if filler else whole[:-100])
    with pytest.raises(TokenseamError, match="delete it to start afresh"):
        use()


def test_an_adapters_stamp_changes_with_its_base(byte_folder, tmp_path):
    base = shutil.copytree(byte_folder, tmp_path / "base")
    (adapter := tmp_path / "adapter").mkdir()
    (adapter / "adapter_config.json").write_text(json.dumps({"base_model_name_or_path": str(base)}))
    before = weights_stamp(str(adapter), None)
    assert weights_stamp(str(adapter), None) == before
    (base / "model.safetensors").write_bytes(b"other")
    assert weights_stamp(str(adapter), None) != before
    assert weights_stamp(str(adapter), None, byte_folder) != weights_stamp(str(adapter), None, base)


def test_a_server_is_compared_with_a_local_backend_and_its_answers_are_never_reused(byte_folder, example, tmp_path):
    settings = EvalSettings(limit=1, output=tmp_path)
    server = StandIn(Codec.load(byte_folder), random_model(SIZE))
    try:
        options = {"threads": 1, "backend_timeout": 100}
        specs = expand_specs([str(byte_folder)], options, ["openvino", server.url], ["float32"], [], {})
        for reused in ([0, 0], [4, 0]):
            done = evaluate([QuestionSuite(example, settings)], specs, settings)
            assert [run.results["requests"]["questions"]["reused"] for run in done.runs] == reused
    finally:
        server.stop()
    assert done.comparisons[0].changes[0].logprob_gap > 1


def test_a_baseline_never_runs_on_the_server_that_holds_the_other_model():
    baseline, served = expand_specs(["new"], {"revision": "v2"}, ["http://127.0.0.1:1"], [], [], {"model": "old"})
    assert [getattr(baseline.options, name) for name in ("model", "backend", "revision")] == ["old", "auto", None]
    assert served.is_remote
