import random
from itertools import pairwise

import pytest

from tokenseam.text.replies.call_reader import ExpectedCalls
from tokenseam.text.replies.format import reply_format
from tokenseam.text.replies.parser import ReplyParser
from tokenseam.text.replies.pieces import CallArguments, CallStart, Content, Thought, joined
from tokenseam.text.replies.reader import StreamReader
from tokenseam.text.reply import Reasoning

THINK = Reasoning("<think>", "</think>", False)
OPENED = Reasoning("<think>", "</think>", True)
ARGUMENTS = '{"a": {"b": "é } \\" </tool_call> [TOOL_CALLS] \\\\"}, "c": [1]}'
F, G = f'{{"name": "f", "arguments": {ARGUMENTS}}}', '{"name": "g", "arguments": {}}'


def call(index=0, name="f", arguments=ARGUMENTS, id=None):
    return [CallStart(index, name, id), CallArguments(index, arguments)]


def tagged(*bodies):
    return "\n".join(f"<tool_call>\n{body}\n</tool_call>" for body in bodies)


BOTH = call() + call(1, "g", "{}")
CASES = [
    ("tags", tagged(F, G) + "\n", BOTH),
    ("tags", f"<tool_call>{F}</tool_call><tool_call>{G}</tool_call>", BOTH),
    ("tags", f" Look:\n{tagged(F)}\nDone. ", [Content(" Look:"), *call(), Content("\nDone. ")]),
    ("tags", f"<think>\nA <tool_call>?\n</think>\n\n{tagged(F)}", [Thought("A <tool_call>?"), *call()]),
    ("tags", f"<think>\nA <tool_call>{{? Go.\n{tagged(F, G)}\n", [Thought("A <tool_call>{? Go."), *BOTH]),
    ("tags", f"<think>{tagged(G)} No.", [Thought(f"{tagged(G)} No.")]),
    ("tags", f"<think>{tagged(G)}\n</think>No.", [Thought(tagged(G)), Content("No.")]),
    ("tags", f"<think>{tagged(G)[:-15]}", [Thought(tagged(G)[:-15])]),
    ("tags", f"<<tool_call>{F}", [Content("<"), *call()]),
    ("tags", tagged(f'{{"arguments": {ARGUMENTS}, "name": "f"}}'), call()),
    ("tags", tagged('{"name": "f", "arguments": "{\\"a\\": 1}"}'), call(arguments='{"a": 1}')),
    ("tags", tagged('{"name": "unknown"}'), call(name="unknown", arguments="{}")),
    ("tags", tagged(F[:-1], G), BOTH),
    ("tags", tagged('{"name": "f", "arguments": {"a": {', G), call(arguments='{"a": {\n') + BOTH[2:]),
    ("tags", '<tool_call>{"name": "f", "arguments": {"a": "cu', call(arguments='{"a": "cu')),
    ("tags", tagged("oops", F), [Content(tagged("oops")), *call()]),
    ("tags", tagged(F, "oops"), [*call(), Content("\n" + tagged("oops"))]),
    ("tags", f'<tool_call>{F[:-1]}, "x": 1}}', [*call(), Content(', "x": 1}')]),
    ("bare", f'\n{{"name": "f", "parameters": {ARGUMENTS}}}', call()),
    ("bare", f'{{"type": "function", {F[1:]}', call()),
    ("bare", f"<|python_tag|>{F}", call()),
    ("bare", f"{F}; {G}", [*call(), Content(f"; {G}")]),
    ("list", f'[TOOL_CALLS] [{F[:-1]}, "id": "abcdefgh1"}}, {G}]', BOTH),
    ("list", f'[TOOL_CALLS][{{"id": "abcdefgh1", {F[1:]}]', call(id="abcdefgh1")),
    ("list", f"[TOOL_CALLS][{F}, 3]", [*call(), Content(", 3]")]),
    ("markers", f"[TOOL_CALLS]f[CALL_ID]abcdefgh1[ARGS]{ARGUMENTS}", call(id="abcdefgh1")),
    ("markers", f"Sure.[TOOL_CALLS]f[ARGS]{ARGUMENTS}[TOOL_CALLS]g[CALL_ID]x[ARGS]{{}}", [Content("Sure."), *BOTH]),
    ("markers", "[TOOL_CALLS]f[CALL_ID]abcdefgh1[ARGS]{}" * 2, call(0, "f", "{}", "abcdefgh1") + call(1, "f", "{}")),
]
NOT_CALLS = [
    ("tags", " a < b <tool_cal \n"),
    ("tags", '<tool_call>\n{"name": "f", "argu'),
    ("tags", tagged('{"name": 3, "arguments": {}}')),
    ("tags", tagged('{"name": "\\ud800", "arguments": {}}')),
    ("tags", tagged('{"name": "f", "arguments": "\\ud800"}')),
    ("tags", tagged('{"name": "f", "arguments": [1]}')),
    ("tags", tagged('{"arguments": {"a": 1}}')),
    ("tags", tagged("{}")),
    ("bare", '{"name": "Ada", "parameters": {}}'),
    ("bare", '{"name": "f", "age": 36}'),
    ("bare", f"Send {F}"),
    ("list", "[TOOL_CALLS][]"),
    ("markers", "[TOOL_CALLS]f[ARGS]none"),
    ("markers", "[TOOL_CALLS][ARGS]{}"),
]


@pytest.fixture(scope="module")
def parser_of(form_codec):
    forms = {name: reply_format(form_codec(name), True).calls for name in ("tags", "bare", "list", "markers")}
    return lambda name, parallel=True: ReplyParser(
        THINK, ExpectedCalls(forms[name], {"f": {}, "g": {}}, parallel and name != "bare")
    )


def parse(parser, *chunks):
    return joined([piece for chunk in chunks for piece in parser.feed(chunk)] + parser.finish())


@pytest.mark.parametrize(("form", "text", "expected"), CASES + [(*each, [Content(each[1])]) for each in NOT_CALLS])
def test_a_reply_is_sorted_whole_or_by_the_character(parser_of, form, text, expected):
    assert parse(parser_of(form), text) == expected
    assert parse(parser_of(form), *text) == expected


@pytest.mark.parametrize(
    ("reasoning", "text", "expected"),
    [
        (THINK, "\n<think>\nOne.\n\nTwo.\n</think>\n\nYes. ", [Thought("One.\n\nTwo."), Content("Yes. ")]),
        (THINK, "<think>\n\n</think>\n\nYes.", [Content("Yes.")]),
        (THINK, "<think>cut </thi", [Thought("cut </thi")]),
        (THINK, " <thin", [Content(" <thin")]),
        (THINK, "Write <think>a</think>", [Content("Write <think>a</think>")]),
        (OPENED, "a <</think>b</think>", [Thought("a <"), Content("b</think>")]),
        (OPENED, "never closed\n", [Thought("never closed\n")]),
        (None, "<think>a</think> ", [Content("<think>a</think> ")]),
        (THINK, "", []),
    ],
)
def test_reasoning(reasoning, text, expected):
    assert parse(ReplyParser(reasoning, None), text) == expected
    assert parse(ReplyParser(reasoning, None), *text) == expected


def test_a_continued_thought_keeps_its_first_space():
    assert parse(ReplyParser(OPENED, None, continues=True), " on</think>") == [Thought(" on")]


def test_pieces_come_as_soon_as_they_are_sure(parser_of):
    parser = parser_of("tags")
    assert parser.feed("<think>Hm") == [Thought("Hm")]
    assert parser.feed("</think>One <tool") == [Content("One")]
    assert parser.feed('_call>{"name": "f", "arguments": {"a') == call(arguments='{"a')
    assert parser.feed('": 1}}</tool_call>') == [CallArguments(0, '": 1}')]
    assert parser.finish() == []


def test_a_call_in_a_thought_that_is_cut_off_stays_there(parser_of):
    parser = parser_of("tags")
    assert joined(parser.feed(f"<think>{tagged(G)}") + parser.finish(is_cut=True)) == [Thought(tagged(G))]


def test_without_parallel_calls_a_second_is_content(parser_of):
    assert parse(parser_of("tags", parallel=False), tagged(F, G)) == [*call(), Content("\n" + tagged(G))]


def test_any_split_of_a_damaged_reply_gives_the_same_pieces_and_loses_no_text(parser_of):
    rng = random.Random(5)
    for _ in range(3000):
        form, text, *_ = rng.choice(CASES + NOT_CALLS)
        for _ in range(rng.randrange(4)):
            start = rng.randint(0, len(text))
            insert = rng.choice(["", "§", "§", " ", '"', "{", "}", "<tool_call>", "</think>", rng.choice(CASES)[1]])
            text = text[:start] + insert + text[start + rng.choice([0, 0, 1, 5, 1000]) :]
        cuts = sorted(rng.choices(range(len(text) + 1), k=rng.randrange(12)))
        pieces = parse(parser_of(form), text)
        assert parse(parser_of(form), *(text[a:b] for a, b in pairwise([0, *cuts, len(text)]))) == pieces, text
        # An id is the one thing that may be dropped.
        if '"id"' not in text and "[CALL_ID]" not in text:
            assert repr(pieces).count("§") == text.count("§"), text


@pytest.mark.parametrize(("form", "text", "_"), CASES)
def test_a_cut_reply_ends_in_content_or_arguments_unless_it_ends_in_markup(parser_of, form, text, _):
    for length in range(len(text)):
        cut = text[:length].removeprefix("<think>")
        pieces = parse(parser_of(form), text[:length])
        if not any(isinstance(piece, CallStart | Thought) for piece in pieces) and cut == text[:length]:
            assert pieces == ([Content(cut)] if cut else [])
        assert repr(pieces).count("é") == cut.count("é")


@pytest.mark.parametrize("form", ["tags", "bare", "list", "markers"])
@pytest.mark.parametrize("start", ["", "<think>", '<tool_call>{"name": "f", "arguments": {', "[TOOL_CALLS]", '{"'])
def test_work_grows_with_the_length_alone(parser_of, monkeypatch, form, start):
    peek, since, work = StreamReader.peek, StreamReader.since, []
    monkeypatch.setattr(StreamReader, "peek", lambda reader: work.append(1) or peek(reader))
    monkeypatch.setattr(
        StreamReader, "since", lambda reader, at: work.append(reader.position - at) or since(reader, at)
    )
    for unit in (" ", "<", "< ", "{", '<tool_call>{"arguments": {"', '[TOOL_CALLS][{"arguments": {', "</think"):
        work.clear()
        text = start + unit * (1000 // len(unit))
        parse(parser_of(form), *text)
        assert sum(work) < 20 * len(text)
