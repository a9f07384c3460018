"""`LLM.chat` gives a reply's content, reasoning and calls beside its whole text."""

import json

import pytest
from fakes import fake_llm
from vocabularies import said, user, with_markers_of
from watching import scripted_model

from tokenseam import Codec, SamplingParams
from tokenseam.job import join_results

TEMPLATE = (
    "{{ tools | tojson if tools }}{% for m in messages %}<|im_start|>{{ m.role }}\n"
    "{{ '<think>' ~ m.reasoning ~ '</think>' if m.reasoning }}{{ m.content }}{% for call in m.tool_calls or [] %}"
    "[TOOL_CALLS]{{ call.function.name }}[ARGS]{{ call.function.arguments | tojson }}{% endfor %}<|im_end|>{% endfor %}"
    "{{ '<|im_start|>assistant\\n' if add_generation_prompt }}"
)
CITY = {"type": "object", "properties": {"city": {"type": "string"}}}
TOOLS = [{"type": "function", "function": {"name": "weather", "parameters": CITY}}]
CALLS = '[TOOL_CALLS]weather[ARGS]{"city": "Oslo"}[TOOL_CALLS]weather[ARGS]{"city": "Zürich"}'
REPLY = f"<think>Hm.</think>One moment.{CALLS}"
GREEDY = {"temperature": 0, "max_tokens": 200}


def writing(folder, reply, template=TEMPLATE, tools=TOOLS):
    codec = Codec.load(with_markers_of(folder, template, ["<|im_end|>"]))
    script = [*codec.encode(reply), *codec.stop_token_ids]
    return fake_llm(codec, scripted_model(codec, codec.encode_chat(user("hi"), tools), [script]))


def cities(output):
    return [json.loads(call["function"]["arguments"])["city"] for call in output.tool_calls]


@pytest.mark.parametrize(
    "options", [{}, {"n": 2}, {"num_beams": 2}, {"skip_special_tokens": False}, {"stop": "Zürich!"}, {"stop": "ARGS"}]
)
def test_the_parts_of_a_reply(tmp_path, options):
    llm, params = writing(tmp_path, REPLY), SamplingParams(**GREEDY, **options)
    pieces = list(llm.chat_stream([user("hi")] * 2, params, tools=TOOLS))
    results = join_results(pieces)
    assert len(results) == 2
    if options == {"skip_special_tokens": False}:
        assert results[0].outputs[0].text == REPLY
    else:
        assert results[0].outputs[0].text == REPLY.replace("[TOOL_CALLS]", "").replace("[ARGS]", "")
    for output in (each for result in results for each in result.outputs):
        assert (output.reasoning, output.content, cities(output)) == ("Hm.", "One moment.", ["Oslo", "Zürich"])
        assert output.finish_reason == "stop"
    assert not any(each.tool_calls for piece in pieces for each in piece.outputs if not each.finish_reason)


def test_the_fields_can_be_sent_back(tmp_path):
    llm = writing(tmp_path, REPLY)
    (output,) = llm.chat(user("hi"), SamplingParams(**GREEDY), tools=TOOLS)[0].outputs
    message = said("assistant", output.content, reasoning=output.reasoning, tool_calls=output.tool_calls)
    assert llm.codec.render_chat([*user("hi"), message], TOOLS, False).endswith(f"{REPLY}<|im_end|>")
    assert len({call["id"] for call in output.tool_calls}) == 2


def test_a_stop_string_that_names_a_marker_leaves_no_trace(tmp_path):
    params = SamplingParams(**GREEDY, stop="[TOOL_CALLS]")
    (output,) = writing(tmp_path, REPLY).chat(user("hi"), params, tools=TOOLS)[0].outputs
    assert (output.content, output.tool_calls) == ("One moment.", [])


@pytest.mark.parametrize(
    ("template", "tools", "cause"),
    [
        (TEMPLATE.replace("{{ call.function.arguments | tojson }}", ""), TOOLS, "cannot parse"),
        (TEMPLATE.removeprefix("{{ tools | tojson if tools }}"), TOOLS, "ignores tools"),
        (TEMPLATE, [{"name": "weather"}], "tools[0]"),
    ],
    ids=["no arguments", "no tools", "another shape of tool"],
)
def test_calls_that_cannot_be_read_stay_in_the_content(tmp_path, caplog, template, tools, cause):
    llm = writing(tmp_path, "<think>Hm.</think>weather(Oslo)", template, tools)
    for _ in range(2):
        (output,) = llm.chat(user("hi"), SamplingParams(**GREEDY), tools=tools)[0].outputs
        assert (output.reasoning, output.content, output.tool_calls) == ("Hm.", "weather(Oslo)", None)
    (warning,) = (each for each in caplog.messages if "stay in the content" in each)
    assert cause in warning


def test_generate_reads_no_reply(tmp_path):
    (output,) = writing(tmp_path, REPLY).generate("hi", SamplingParams(max_tokens=2))[0].outputs
    assert (output.content, output.reasoning, output.tool_calls) == (None, None, None)
