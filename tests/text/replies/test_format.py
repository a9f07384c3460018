import pytest
from round_trip import QUESTION, parsed, tools_of
from small_templates import template_of

from tokenseam.text.replies.format import reply_format
from tokenseam.text.replies.plan import plan_reply
from tokenseam.text.replies.slots import Slot

THINK = ("<think>", "</think>")
OBJECT = '{"name": "NAME", "arguments": ARGUMENTS}'
HERMES = ("<tool_call>\n", OBJECT, "\n</tool_call>\n<tool_call>\n", "\n</tool_call>")
LLAMA = ("", '{"name": "NAME", "parameters": ARGUMENTS}', None, "")
MISTRAL_LIST = ("[TOOL_CALLS][", '{"name": "NAME", "arguments": ARGUMENTS, "id": "ID"}', ", ", "]")
MISTRAL_MARKERS = ("[TOOL_CALLS]", "NAME[CALL_ID]ID[ARGS]ARGUMENTS", "[TOOL_CALLS]", "")
INDEXED = ("<tool_call>fn.", "NAME:INDEX[ARGS]ARGUMENTS", "</tool_call><tool_call>fn.", "</tool_call>")
IGNORED, UNPARSED = "ignored", "unparsed"
EACH = "{{ tools }}{% for m in messages %}<|turn|>CONTENT<|end|>{% endfor %}{{ '<|turn|>' * add_generation_prompt }}"


def reasoning_of(codec):
    """The same with tools and without."""
    (block,) = {reply_format(codec, with_tools).layout.reasoning for with_tools in (False, True)}
    return block and (block.opener, block.closer)


def calls_of(codec, **switches):
    found = reply_format(codec, True, switches)
    if not (form := found.calls):
        return UNPARSED if found.shows_tools else IGNORED
    call = "".join(part.name if isinstance(part, Slot) else part for part in form.call)
    return form.opening, call, form.between, form.closing


@pytest.mark.parametrize("thinks", [False, True])
@pytest.mark.parametrize(
    ("form", "expected"),
    [
        ("tags", HERMES),
        ("bare", LLAMA),
        ("list", MISTRAL_LIST),
        ("markers", MISTRAL_MARKERS),
        ("indexed", INDEXED),
        ("unknown", UNPARSED),
    ],
)
def test_each_form_is_found(form_codec, form, expected, thinks):
    codec = form_codec(form, thinks)
    assert calls_of(codec) == expected
    assert reasoning_of(codec) == (THINK if thinks else None)


def test_a_switch_may_choose_the_form(byte_codec):
    codec = byte_codec("{% if bare %}" + template_of("bare") + "{% else %}" + template_of("tags") + "{% endif %}")
    assert (calls_of(codec), calls_of(codec, bare=True)) == (HERMES, LLAMA)


@pytest.mark.parametrize(
    ("start", "expected"),
    [
        ("'<think>\\n'", THINK),
        ("'[PLAN]'", ("[PLAN]", "[/PLAN]")),
        ("('<think>\\n\\n</think>\\n' if enable_thinking is false else '')", THINK),
        ("('<think>' if enable_thinking else '')", THINK),
    ],
)
def test_reasoning_is_found_in_the_generation_prompt(form_codec, start, expected):
    codec = form_codec("tags", start=start)
    assert reasoning_of(codec) == expected
    assert calls_of(codec) == HERMES


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ("{{ m.content.split('</think>')[-1] }}", THINK),
        (
            "{{ m.content if m.content is string else '<a>' + m.content[0].thinking + '<b>' + m.content[1].text }}",
            ("<a>", "<b>"),
        ),
        ("{{ m.content if m.content is string else '<a>' + m.content.blocks | join('<b>', 'text') }}", ("<a>", "<b>")),
        (
            "{% if m.tool_calls %}{{ '<a>' + m.reasoning + '<b>' if m.reasoning }}"
            "<c>{{ m.tool_calls[0].function.name }}{% endif %}{{ m.content }}",
            ("<a>", "<b>"),
        ),
        (
            "{{ '<|open|>plan<|sep|>' + m.reasoning + '<|close|>plan<|sep|>' if m.reasoning }}{{ m.content }}",
            ("<|open|>plan<|sep|>", "<|close|>plan<|sep|>"),
        ),
        ("{{ m | tojson }}", None),
    ],
    ids=["cut from old turns", "a part", "a block", "only before a call", "named markers", "printed as data"],
)
def test_reasoning_is_found_wherever_the_template_takes_it(byte_codec, content, expected):
    assert reasoning_of(byte_codec(EACH.replace("CONTENT", content))) == expected


def test_a_prompt_that_closes_the_block_does_not_name_its_opener(byte_codec):
    template = EACH.replace("CONTENT", "{{ '<a>' ~ m.reasoning ~ '<b>' if m.role == 'assistant' }}{{ m.content }}")
    assert reasoning_of(byte_codec(template + "{{ '<a><b>' * add_generation_prompt }}")) == ("<a>", "<b>")


BLOCK = {"open": "<a>\n", "close_pattern": r"<b\|>\s*"}
TAGGED = {
    "open_pattern": r"\s*<c>\s*<f=(?P<name>[^>\n]+)>",
    "close": "</c>",
    "content": "xml-inline",
    "content_args": {"tag_pattern": r"<p=(?P<key>[^>]+)>(?P<value>.*?)</p>"},
}


@pytest.mark.parametrize(
    ("calls", "text"),
    [
        (
            {"open": "<c>", "close": "</c>", "content": "json", "repeats": True},
            '<c>{"name": "f", "arguments": {"x": 1}}</c>',
        ),
        ({"open_pattern": r"<c>(?P<name>\w+)", "close": "</c>", "content": "json"}, '<c>f{"x": 1}</c>'),
        (TAGGED, "<c>\n<f=f>\n<p=x>1</p>\n</c>"),
    ],
)
def test_a_response_template_says_what_the_chat_template_does_not(byte_codec, calls, text):
    declared = {"fields": {"thinking": BLOCK, "tool_calls": calls}}
    codec = byte_codec(EACH.replace("CONTENT", "{{ m.content }}"), response_template=declared)
    plan = plan_reply(codec, codec.encode_chat([QUESTION]), tools_of({"f": {}}))
    assert parsed(plan, f"<a>Hm.<b|>{text}") == ("Hm.", "", [("f", {"x": 1})])


@pytest.mark.parametrize(
    ("schema", "expected"),
    [
        ({"x-regex": r"(?:<a>\n?(?P<reasoning_content>.+?)<b\|>)?\s*(?P<content>.*)"}, ("<a>", "<b|>")),
        ({"properties": {"thinking": {"x-regex": r"<a>(.*?)<b\|>"}}}, ("<a>", "<b|>")),
        ({"x-regex": "(?P<thinking>.*)"}, None),
        ({"x-regex": 3, "properties": []}, None),
    ],
)
def test_a_response_schema_names_the_reasoning(byte_codec, schema, expected):
    assert reasoning_of(byte_codec(EACH.replace("CONTENT", "{{ m.content }}"), response_schema=schema)) == expected


@pytest.mark.parametrize(
    "template",
    [
        None,
        "{{ raise_exception('no') }}",
        "{% for m in messages %}{{ m.content }}{{ '<AI>' * loop.first }}{% endfor %}",
    ],
)
def test_a_model_with_neither_has_a_plain_format(byte_codec, template, caplog):
    codec = byte_codec(template)
    reply_format(codec, with_tools=False)
    assert not caplog.records
    assert (calls_of(codec), reasoning_of(codec)) == (IGNORED, None)


def test_a_model_is_probed_once(form_codec):
    codec = form_codec("tags")
    assert reply_format(codec, True) is reply_format(codec, True)
