"""The manual's examples run, its commands are the command line's, and its links lead somewhere."""

import re
import shlex
from functools import partial
from pathlib import Path
from shutil import copytree
from subprocess import CalledProcessError

import pytest
from byte_model import write_byte_model, write_quiz
from cli.conftest import command  # noqa: F401
from guides import run_guide
from serving import Script, fake_pipeline, serve_pipeline
from typer.main import get_command

from tokenseam import Codec
from tokenseam.cli import app

ROOT = Path(__file__).parents[1]
MANUAL = sorted((ROOT / "docs").glob("*.md"))
GUIDES = sorted((ROOT / "docs" / "guides").glob("*.md"))
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *MANUAL, *GUIDES]
SUBCOMMANDS = get_command(app).commands
# A command with one of these needs a server, a data set or a conversion, or never ends. It is parsed and not run.
NOT_RUN = re.compile(r"^serve |--tasks|--against|://|\.gguf")
CALL = '<tool_call>{"name": "weather", "arguments": {"city": "Oslo"}}</tool_call>'
TEMPLATE_WITH_TOOLS = (
    "{{ tools | tojson }}{% for message in messages %}<|{{ message.role }}|>{{ message.content or '' }}"
    "{% for call in message.tool_calls or [] %}"
    '<tool_call>{"name": "{{ call.function.name }}", "arguments": {{ call.function.arguments | tojson }}}</tool_call>'
    "{% endfor %}<|end|>{% endfor %}{% if add_generation_prompt %}<|assistant|>{% endif %}"
)


def anchors(page):
    headings = re.findall(r"^#+ (.+)$", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def code(page, language=r"\w*"):
    blocks = re.findall(r"^```(\w*)\n(.*?)^```$", page.read_text(), re.DOTALL | re.MULTILINE)
    return "".join(text for kind, text in blocks if re.fullmatch(language, kind))


def shell_examples(pages=PAGES):
    """What follows `tokenseam` in each command, without its comment."""
    text = "".join(map(code, pages)).replace("\\\n", " ")
    lines = re.findall(r"(?:^|^\$ |&& |\| )tokenseam (.+)", text, re.MULTILINE)
    return list(dict.fromkeys(re.sub(r"\s+#.*", "", line) for line in lines))


# A guide's commands build on each other, so scripts/test-wheel runs them in their order.
RUN = [line for line in shell_examples([page for page in PAGES if page not in GUIDES]) if not NOT_RUN.search(line)]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_a_file_and_a_heading(page):
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.is_file()
        assert not anchor or anchor in anchors(target)


def test_the_readme_lists_every_page():
    listed = re.findall(r"\((docs/[\w/-]+\.md)", PAGES[0].read_text())
    assert {ROOT / name for name in listed} == {*MANUAL, *GUIDES}


def test_a_guide_runs_its_commands_in_order_and_ends_at_one_that_fails(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    guide = Path("guide.md")
    guide.write_text(
        "```sh\nNAME=one\necho $NAME \\\n  two > written\ntouch skipped\n```\n```\ntouch shown\n```\n"
        "```sh\nfalse | cat\ntouch late\n```\n"
    )
    with pytest.raises(CalledProcessError, match="false"):
        run_guide(guide, skipped=["skipped"])
    assert {file.name for file in tmp_path.iterdir()} == {"guide.md", "written"}
    assert Path("written").read_text() == "one two\n"


@pytest.mark.parametrize("name", SUBCOMMANDS)
def test_the_manual_has_an_example_and_every_option_of_a_command(name):
    assert name in {line.split()[0] for line in shell_examples()}
    named = set(re.findall(r"(?<![\w-])--?[a-z][\w-]*", "".join(page.read_text() for page in MANUAL)))
    shown = [each for each in SUBCOMMANDS[name].params if each.param_type_name == "option" and not each.hidden]
    assert [each.opts for each in shown if named.isdisjoint(each.opts + each.secondary_opts)] == []


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    return write_byte_model(tmp_path_factory.mktemp("docs"), max_position_embeddings=256)


@pytest.fixture(autouse=True)
def _no_auto_tokenizer(monkeypatch):
    """An evaluation would ask it in another process, which takes seconds."""
    monkeypatch.setattr("tokenseam.evaluation.execution.auto_tokenizer.find_spec", lambda name: None)


@pytest.fixture
def openai_client(tmp_path, smollm):
    """The real server, with a scripted model that can call a tool."""
    codec = Codec.load(write_byte_model(tmp_path, TEMPLATE_WITH_TOOLS))
    with serve_pipeline(fake_pipeline(codec, Script(codec, CALL)), model_names=[smollm]) as served:
        yield {"http://127.0.0.1:8000": served.url}


@pytest.fixture
def lm_eval_task(tmp_path, monkeypatch, smollm, tiny):
    """Three questions stand in for ARC, which is on the Hub, and the tiny model answers them."""
    from lm_eval.tasks import TaskManager

    write_quiz(tmp_path, task="arc_easy", dataset_path=str(tmp_path / "example" / "quiz"))
    manager = partial(TaskManager, include_path=str(tmp_path), include_defaults=False)
    monkeypatch.setattr("lm_eval.evaluator.TaskManager", manager)
    monkeypatch.setattr("lm_eval.evaluator.add_env_info", lambda results: None)  # It runs pip, for seconds.
    return {smollm: str(tiny)}


@pytest.mark.parametrize("page", [page for page in PAGES if code(page, "python")], ids=lambda page: page.name)
def test_python_examples_run_and_print(page, request, capsys):
    source = code(page, "python")
    for sign, fixture in {"import OpenAI": "openai_client", "import lm_eval": "lm_eval_task"}.items():
        for written, stand_in in request.getfixturevalue(fixture).items() if sign in source else ():
            assert written in source
            source = source.replace(written, stand_in)
    exec(source, {})
    assert capsys.readouterr().out.strip()


@pytest.mark.parametrize("line", [line for line in shell_examples() if line not in RUN])
def test_shell_examples_that_cannot_run_here_are_parsed(line):
    name, *arguments = shlex.split(line)
    assert SUBCOMMANDS[name].make_context(name, arguments).params["model"]


@pytest.mark.parametrize("line", RUN)
def test_shell_examples_run_on_the_tiny_model(line, command, tiny, smollm, tmp_path, monkeypatch):  # noqa: F811
    monkeypatch.chdir(tmp_path)
    copytree(ROOT / "examples", "examples")
    Path("chat.json").write_text('[{"role": "user", "content": "Hi"}]')
    words = shlex.split(line.partition(" < ")[0])
    ended = command(*(tiny if word in ("MODEL", "$MODEL", smollm) else word for word in words), stdin=b"Hi\n")
    assert (ended.status, bool(ended.out)) == (0, True), ended.err
