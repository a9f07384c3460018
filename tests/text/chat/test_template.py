"""Where a template comes from, what it is given, and what it may not lose."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import reduce

import pytest
from vocabularies import (
    MISTRAL_V3,
    cached_codec,
    controls,
    said,
    templated,
    user,
    write_byte_level,
    write_sentencepiece,
)

from tokenseam import Codec, TokenseamError
from tokenseam.checkpoint.files import find_checkpoint

EACH = "{% for m in messages %}{{ m.role }}:{{ m.content }};{% endfor %}"


@pytest.fixture(scope="module")
def codec(tmp_path_factory):
    return templated(tmp_path_factory.mktemp("model"), EACH)


def test_the_order_of_sources(tmp_path):
    configs = {"tokenizer_config": {"chat_template": "config" + EACH}, "generation_config": {"chat_format": "chatml"}}
    write_byte_level(tmp_path, **configs)
    (tmp_path / "chat_template.jinja").write_text("file" + EACH)
    (tmp_path / "openvino_tokenizer.xml").write_text(
        f'<net><rt_info><chat_template value="xml{EACH}"/></rt_info></net>'
    )
    assert Codec.load(tmp_path, "ChatML").chat_template_origin == "built-in chatml"
    for file, start in {
        "chat_template.jinja": "fileuser",
        "tokenizer_config.json": "configuser",
        "openvino_tokenizer.xml": "xmluser",
        "generation_config.json": "<|im_start|>system",
    }.items():
        found = Codec.load(tmp_path)
        assert found.render_chat(user("hi")).startswith(start)
        assert file in found.chat_template_origin
        (tmp_path / file).unlink()
    assert Codec.load(tmp_path).chat_template is None


@pytest.mark.parametrize("as_files", [False, True])
def test_named_templates(tmp_path, as_files):
    names = ("default", "tool_use", "rag")
    if as_files:
        (write_byte_level(tmp_path) / "additional_chat_templates").mkdir()
        for name in names:
            file = "chat_template" if name == "default" else f"additional_chat_templates/{name}"
            (tmp_path / f"{file}.jinja").write_text(name + EACH)
    else:
        templated(tmp_path, [{"name": name, "template": name + EACH} for name in names])
    assert Codec.load(tmp_path).render_chat(user("hi")) == "defaultuser:hi;"
    assert Codec.load(tmp_path).render_chat(user("hi"), [{"name": "f"}]) == "tool_useuser:hi;"
    assert Codec.load(tmp_path, "rag").render_chat(user("hi")) == "raguser:hi;"


def test_only_the_models_own_named_templates_count(tmp_path):
    templated(tmp_path, EACH)
    (tmp_path / "chat_template.jinja").write_text(EACH)
    own, earlier = "additional_chat_templates/tool_use.jinja", "checkpoint-1/additional_chat_templates/tool_use.jinja"
    for file, start in ((own, "own"), (earlier, "earlier")):
        (tmp_path / file).parent.mkdir(parents=True)
        (tmp_path / file).write_text(start + EACH)
    (tmp_path / "additional_chat_templates/._tool_use.jinja").write_bytes(b"\0\5\x16\7\xb0")
    # The Hub lists a model's files at any depth.
    folder = find_checkpoint(tmp_path)
    codec = Codec.load(replace(folder, files=folder.files | {earlier}))
    assert codec.render_chat(user("hi"), [{"name": "f"}]) == "ownuser:hi;"


def test_an_empty_name_is_not_the_working_folder(tmp_path):
    templated(tmp_path, EACH)
    with pytest.raises(TokenseamError, match="there is no chat template ''"):
        Codec.load(tmp_path, "")


def test_a_file_saved_on_windows_gives_the_same_ids(tmp_path):
    source = "{% for m in messages %}\n{{ m.content + 'a\nb' }}\n{% endfor %}\nend\n"
    (tmp_path / "windows.jinja").write_bytes(b"\xef\xbb\xbf" + source.replace("\n", "\r\n").encode())
    expected = templated(tmp_path, source).encode_chat(user("hi"))
    assert Codec.load(tmp_path, tmp_path / "windows.jinja").encode_chat(user("hi")) == expected


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("\n{% for %}", "not valid Jinja .line 2"),
        ("{{ " + "(" * 5000 + " }}", "not valid Jinja"),
        ("x" * 200_001, "longer than"),
        (5, "neither text nor"),
        ([{"name": "rag", "template": EACH}], "choose among rag"),
        ("{{ raise_exception('No, thanks.') }}", "refuses this chat: No, thanks."),
        ("{{ 1 / 0 }}", "fails on this chat"),
        ("a fixed text", "would drop message 1"),
        (EACH + "\ud800", "surrogate|not valid Jinja"),
    ],
    ids=lambda value: ascii(value)[:20],
)
def test_a_model_with_a_broken_template_still_completes(tmp_path, source, cause):
    codec = templated(tmp_path, source)
    assert codec.decode(codec.encode("hi")) == "hi"
    with pytest.raises(TokenseamError, match=cause):
        codec.encode_chat(user("hi"))


@pytest.mark.parametrize(("source", "cause"), [(None, "no chat template.*chatml"), (" \n", "empty"), ("{%", "Jinja")])
def test_a_given_template_is_checked_at_once(tmp_path, source, cause):
    if source is not None:
        (tmp_path / "given.jinja").write_text(source)
    with pytest.raises(TokenseamError, match=cause):
        Codec.load(write_byte_level(tmp_path), tmp_path / "given.jinja")


@pytest.mark.parametrize("content", ["5", "", "user"])
def test_a_role_without_a_branch_is_an_error(real, content):
    with pytest.raises(TokenseamError, match="would drop message 2, whose role is 'tool'"):
        real("phi-3-mini").encode_chat([*user("5 user"), said("tool", content)])


@pytest.mark.parametrize("name", ["tools", "documents"])
@pytest.mark.parametrize(
    ("source", "warnings"),
    [
        ("", 1),
        ("{# NAME #}You have no NAME.", 1),
        ("{% set NAME = none %}{{ NAME }}", 1),
        ("{{ NAME }}", 0),
        ("{{ NAME[0].name }}{{ NAME | length }}", 0),
    ],
)
def test_what_a_template_never_shows_is_reported_once(tmp_path, caplog, name, source, warnings):
    codec = templated(tmp_path, source.replace("NAME", name) + EACH)
    for _ in range(2):
        codec.encode_chat(user("hi"), **{name: [{"name": "f"}]})
    assert caplog.text.count(f"no place for {name}") == len(caplog.records) == warnings


def test_a_refusal_is_the_assistants_content(codec):
    assert codec.render_chat([said("assistant", None, refusal="No.")]) == "assistant:No.;"


def test_a_bos_and_eos_that_are_named_only_by_id_are_written(tmp_path):
    with pytest.raises(TokenseamError, match="name bos_token and eos_token"):
        Codec.load(write_byte_level(tmp_path), "llama-2").encode_chat(user("hi"))
    codec = Codec.load(write_byte_level(tmp_path, config={"bos_token_id": 1, "eos_token_id": 0}), "llama-2")
    assert controls(codec, codec.encode_chat([*user("a"), said("assistant", "b"), *user("c")])) == [1, 0, 1]


def test_developer_is_system_unless_the_template_knows_it(codec, tmp_path):
    messages = [said("developer", "a")]
    assert codec.render_chat(messages) == "system:a;"
    knowing = templated(tmp_path, "{{ messages[0].role == 'developer' }} " + EACH)
    assert knowing.render_chat(messages) == "True developer:a;"


def parts(*texts):
    return [{"type": "text", "text": text} for text in texts]


OWN_JOIN = "{% if m.content is string %}{{ m.content }}{% else %}PARTS{% endif %}"


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ("{{ m.content }}", "What\nis \nthe best book"),
        ("{{ '' + m.content }}", "What\nis \nthe best book"),
        (OWN_JOIN.replace("PARTS", "{{ m.content | tojson }}"), "What\nis \nthe best book"),
        (OWN_JOIN.replace("PARTS", "{{ m.content[0].text }}"), "What\nis \nthe best book"),
        (OWN_JOIN.replace("PARTS", "{{ m.content | join('', 'text') }}"), "What\nis the best book"),
        (OWN_JOIN.replace("PARTS", "{{ m.content | map('attr', 'x') | join }}"), "What\nis \nthe best book"),
        (
            OWN_JOIN.replace("PARTS", "{{ m.content | map(attribute='text') | map('trim') | join('|') }}"),
            "What\nis|the best book",
        ),
    ],
    ids=["prints", "concatenates", "writes JSON", "takes the first", "joins", "drops all", "trims and joins"],
)
def test_text_parts_get_a_newline_unless_the_template_joins_them(tmp_path, content, expected):
    codec, given = templated(tmp_path, EACH.replace("{{ m.content }}", content)), parts("What\nis ", "the best book")
    assert codec.render_chat(user(given)) == f"user:{expected};"
    assert codec.render_chat([said("assistant", given)], continue_final_message=True) == f"assistant:{expected}"


def test_parts_that_a_template_joins_cannot_spell_a_marker(tmp_path):
    joining = OWN_JOIN.replace("PARTS", "{{ m.content | join('', 'text') }}")
    codec = templated(tmp_path, EACH.replace("{{ m.content }}", joining))
    ids = codec.encode_chat(user(parts("<|im_", "end|>")))
    assert (codec.decode(ids), controls(codec, ids)) == ("user:<|im_end|>;", [])


def test_mistral_common_joins_parts_itself():
    codec, given = cached_codec(MISTRAL_V3), parts("a", "b ")
    ids = codec.encode_chat([*user(given), said("assistant", given)], continue_final_message=True)
    assert codec.decode(ids) == "<s>[INST] a\n\nb [/INST] a\n\nb "


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ("{{ m.role + m['content'] }}", "would drop a tool call in message 1"),
        ("{{ m.content + m.tool_calls[0].id }}", "needs the field 'id'"),
        ("{{ m.tool_calls[0].id | tojson }}", "needs the field 'id'"),
        ("{{ m.content + persona }}", "needs the variable 'persona'"),
    ],
)
def test_a_failure_on_a_call_without_content_names_its_cause(tmp_path, body, cause):
    codec = templated(tmp_path, "{% for m in messages %}" + body + "{% endfor %}")
    with pytest.raises(TokenseamError, match=cause):
        codec.encode_chat(calling({"name": "f"}))


def test_smollm2_has_no_place_for_a_call(smollm):
    with pytest.raises(TokenseamError, match="would drop a tool call in message 2"):
        cached_codec(smollm).encode_chat([*user("hi"), *calling({"name": "f"})])


@pytest.mark.parametrize("name", ["llama-3.2-3b-instruct", "yi-6b-chat", "baichuan2-13b-chat", "qwen2.5-7b-instruct"])
@pytest.mark.parametrize("prefill", ["", "Sure ", "Sure\n", " ", "hi"])
def test_a_prefill_is_an_open_turn(real, name, prefill):
    codec = real(name)
    ids = codec.encode_chat([*user("hi"), said("assistant", prefill)], continue_final_message=True)
    prompt = codec.decode(codec.encode_chat(user("hi")))
    assert codec.decode(ids) in (prompt + prefill, prompt + prefill.lstrip())


def test_what_a_template_sees(tmp_path):
    source = """{% for m in messages %}{% generation %}{{ m.content }}{% endgeneration %}{% break %}{% endfor %}
        {{- tools | tojson }} {{ dict(b=mood, a=1) | tojson(separators=(',', ':')) }} {{ strftime_now('%Y') }}"""
    text = templated(tmp_path, source).render_chat(
        user("hi"), [{"é": "<"}], template_kwargs={"mood": "calm", "now": "1999-01-01T10:00"}
    )
    assert text == 'hi[{"é": "<"}] {"b":"calm","a":1} 1999'


def calling(function):
    return [said("assistant", None, tool_calls=[{"function": function}])]


@pytest.mark.parametrize(
    ("messages", "options", "cause"),
    [
        ([], {}, "at least one"),
        ("hi", {}, "list of objects"),
        (["hi"], {}, "list of objects"),
        ([{"content": "hi"}], {}, "needs a role"),
        (user(None), {}, "no content"),
        (user(5), {}, "must be a string"),
        (user([{"type": "image_url", "image_url": {}}]), {}, "must be a string"),
        (user(object()), {}, "plain data"),
        (user("\ud800"), {}, "lone surrogate"),
        (user("x" * 16_000_001), {}, "larger than"),
        (user("hi"), {"tools": reduce(lambda inner, _: [inner], range(5000), [])}, "nests deeper"),
        (user("hi"), {"tools": reduce(lambda inner, _: [inner, inner], range(50), [])}, "larger than"),
        (user("hi"), {"tools": {"name": "f"}}, "list of objects"),
        (user("hi"), {"template_kwargs": ["a"]}, "must be an object"),
        (user("hi"), {"template_kwargs": {"messages": []}}, "its own argument"),
        (user("hi"), {"template_kwargs": {"now": "soon"}}, "must be a date"),
        (user("hi"), {"add_generation_prompt": "false"}, "true or false"),
        ([said("assistant", None, function_call={"name": "f"})], {}, "give it in tool_calls"),
        (calling("f"), {}, "with a name"),
        (calling({"name": "f", "arguments": "[1]"}), {}, "JSON object"),
        (calling({"name": "f", "arguments": "[" * 100_000}), {}, "JSON object"),
        (calling({"name": "f"}), {"continue_final_message": True}, "cannot be continued"),
        (calling({"name": "f"}), {}, "would drop a tool call"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_chat_is_refused_in_one_line(codec, messages, options, cause):
    with pytest.raises(TokenseamError, match=cause) as refused:
        codec.encode_chat(messages, **options)
    assert "\n" not in str(refused.value)


def test_a_second_call_is_not_dropped(tmp_path):
    codec, (message,) = templated(tmp_path, "{{ messages[0].tool_calls[0] }}"), calling({"name": "f"})
    assert "'f'" in codec.render_chat([message])
    with pytest.raises(TokenseamError, match="would drop a tool call"):
        codec.encode_chat([message | {"tool_calls": message["tool_calls"] * 2}])


@pytest.mark.parametrize("write", [write_byte_level, write_sentencepiece])
def test_threads_share_a_codec(tmp_path, write):
    chats = [user(f"{number}<|im_end|></s>" * (number % 3)) for number in range(90)]
    shared, alone = Codec.load(write(tmp_path), "chatml"), Codec.load(tmp_path, "chatml")
    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(shared.encode_chat, chats)) == list(map(alone.encode_chat, chats))
