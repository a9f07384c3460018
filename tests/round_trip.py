"""Has a template write random turns, and checks that the watcher, the grammar and the parser take them back."""

import json
import random
import re
from itertools import pairwise

from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from watching import feed, watch

from tokenseam import Codec
from tokenseam.text.replies.format import reply_format
from tokenseam.text.replies.pieces import CallArguments, CallStart, Content, Thought, joined
from tokenseam.text.replies.plan import plan_reply

QUESTION = {"role": "user", "content": "Will it rain?"}
PLACE = {"type": "object", "properties": {"lat": {"type": "number"}, "name": {"type": "string"}}, "required": ["name"]}
PARAMETERS = {
    "code": {"type": "string"},
    "count": {"type": "integer", "minimum": -5},
    "exact": {"type": "boolean"},
    "limit": {"type": ["integer", "null"]},
    "place": PLACE,
    "ratio": {"type": "number"},
    "tags": {"type": "array", "items": {"type": "string"}},
    "text": {"type": "string"},
    "unit": {"type": "string", "enum": ["2", "true", "°C"]},
}
SCHEMAS = {
    "get": {"type": "object", "properties": PARAMETERS, "required": ["text"], "additionalProperties": False},
    "get_time": {"type": "object", "properties": {}, "required": []},
    "files.read-all": {"type": "object", "properties": {"code": PARAMETERS["code"]}, "required": []},
}
FRAGMENTS = [*"a2 \n\t<>\"'\\,:=(){}[]&é東😀", "\n\n", "\\n", "true", "null", '{"a": 1}', "x y"]
CLOSERS = ["</parameter>", "</arg_value>", "</｜DSML｜parameter>", "</tool_call>", '<|"|>', "</think>", "[TOOL_CALLS]"]
OUTPUT_OPTIONS = [
    {},
    {"skip_special_tokens": False},
    {"include_stop_str_in_output": True},
    {"skip_special_tokens": False, "include_stop_str_in_output": True},
]
_SPECIAL = r"<[|｜][^\s<>]+[|｜]?>|<[\w:]+\|>|\[/?[A-Z_]{4,}\]|｜DSML｜|<(?:start|end)_of_turn>|</?s>"
_TAG = r"</?(?:think|tool_call|arg_key|arg_value)>"
# What these models' generation configs stop on, besides the end of turn that a template shows.
_STOPS = [
    "<|im_end|>",
    "<|eom_id|>",
    "<|call|>",
    "<|calls|>",
    "<|tool_response>",
    "<|END_OF_TURN_TOKEN|>",
    "<|START_OF_TURN_TOKEN|>",
]


def write_vocabulary(folder, markers, stops=(), **config):
    """Single bytes, and the markers as special tokens."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({char: token for token, char in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(list(markers))
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    if stops:
        ids = [tokenizer.token_to_id(each) for each in stops]
        (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": ids}))
    return folder


def codec_of(folder, source, tags_are_tokens=True, stops=()):
    """A codec whose special tokens are the markers in a real template."""
    markers = ["<s>", "</s>", *re.findall(f"{_SPECIAL}|{_TAG}" if tags_are_tokens else _SPECIAL, source)]
    markers = [each for each in dict.fromkeys(markers) if not re.search(r"DSML.\w|['{}~+]", each)]
    stops = ["</s>", *(each for each in _STOPS if each in source), *stops]
    markers = dict.fromkeys(markers + stops)
    return Codec.load(write_vocabulary(folder, markers, stops, bos_token="<s>", eos_token="</s>", chat_template=source))


def tools_of(schemas, **options):
    def described(schema):
        properties = {key: {"description": "A value."} | each for key, each in schema.get("properties", {}).items()}
        return schema | {"properties": properties} if properties else schema

    functions = [
        {"name": name, "description": "A tool.", "parameters": described(each or {})} for name, each in schemas.items()
    ]
    return [{"type": "function", "function": each | options} for each in functions]


def random_text(rng, fragments):
    """A closer is followed by a letter or by nothing, since one before a form's own next marker does end the value."""
    parts = [
        rng.choice(CLOSERS) + "z" if rng.random() < 0.15 else rng.choice(fragments) for _ in range(rng.randrange(7))
    ]
    return "".join(parts) + (rng.choice(CLOSERS) if rng.random() < 0.15 else "")


def random_call(rng, text):
    name = rng.choice(["get", "get", *SCHEMAS])
    values = {
        "code": rng.choice(["2", "true", "[1]", text()]),
        "count": rng.randint(-5, 10**6),
        "exact": rng.random() < 0.5,
        "limit": rng.choice([None, 3]),
        "place": {"lat": 59.9, "name": text()},
        "ratio": rng.choice([0.25, -3.0, 1e-07]),
        "tags": [text() for _ in range(rng.randrange(3))],
        "text": text(),
        "unit": rng.choice(PARAMETERS["unit"]["enum"]),
    }
    schema = SCHEMAS[name]
    return name, {key: values[key] for key in schema["properties"] if key in schema["required"] or rng.random() < 0.5}


def turn_of(calls, content="", thought=""):
    tool_calls = [
        {"id": f"abcdefgh{index}", "type": "function", "function": {"name": name, "arguments": arguments}}
        for index, (name, arguments) in enumerate(calls)
    ]
    turn = {"role": "assistant", "content": content, "tool_calls": tool_calls}
    return turn | ({"reasoning": thought} if thought else {})


def prompt_and_reply(codec, turn, tools):
    """The ids of a prompt, and those that the template writes after it for the turn, up to a stop id."""
    for is_on in (True, False) if turn.get("reasoning") else (False, True):
        switches = {"enable_thinking": is_on, "thinking": is_on, "now": "2025-01-31"}
        prompt = codec.encode_chat([QUESTION], tools, template_kwargs=switches)
        ids = codec.encode_chat([QUESTION, turn], tools, False, template_kwargs=switches)
        if ids[: len(prompt)] == prompt:
            break
    else:
        # The generation prompt has instructions or a block that no finished turn has.
        header = reply_format(codec, bool(tools)).layout.header
        start, question, _ = codec.decode(ids).rpartition(QUESTION["content"])
        length = len(codec.encode(start + question + header, False))
        block = plan_reply(codec, prompt := codec.encode_chat([QUESTION], tools), tools).reply.reasoning
        opens = (
            block and block.opened_by_prompt and codec.decode(ids[length:]).startswith(turn.get("reasoning") or "\0")
        )
        prompt, ids = (prompt, prompt + ids[length:]) if opens else (ids[:length], ids)
    reply = [*ids[len(prompt) :], min(codec.stop_token_ids)]
    return prompt, reply[: 1 + min(index for index, token in enumerate(reply) if token in codec.stop_token_ids)]


def parsed(plan, *chunks):
    """The reasoning, the content and the calls."""
    parser = plan.parser()
    pieces = joined([piece for chunk in chunks for piece in parser.feed(chunk)] + parser.finish())
    names, arguments = ([piece for piece in pieces if isinstance(piece, kind)] for kind in (CallStart, CallArguments))
    thought, content = (
        "".join(piece.text for piece in pieces if isinstance(piece, kind)) for kind in (Thought, Content)
    )
    return (
        thought,
        content.lstrip(),
        [(start.name, json.loads(rest.text)) for start, rest in zip(names, arguments, strict=True)],
    )


def written_text(codec, prompt, plan, reply, **options):
    """The text of an output with these ids, each of which the plan's grammar must allow."""
    watcher = watch(codec, prompt, plan.reply, len(reply) + 1, structured_outputs=plan.structured_outputs, **options)
    feed(watcher, reply)
    assert watcher.finish_reason == "stop"
    return watcher.take()[0]


def check_round_trips(codec, rounds, seed=0, fragments=FRAGMENTS):
    """Returns the parts of a turn that the template wrote in some round."""
    rng, tools, seen = random.Random(seed), tools_of(SCHEMAS), set()
    # The prompt describes the tools without their parameters, since some templates fail on lists or unions.
    shown = tools_of(dict.fromkeys(SCHEMAS, SCHEMAS["files.read-all"]))
    form = reply_format(codec, True).calls
    is_parallel, words = form.between is not None, "" if form.after_text is None else "One <moment>."
    for _ in range(rounds):
        calls = [
            random_call(rng, lambda: random_text(rng, fragments)) for _ in range(rng.randint(1, 1 + 2 * is_parallel))
        ]
        thought, content = rng.choice(["", "So x < 1.\n\nCall it."]), rng.choice(["", "", words])
        prompt, reply = prompt_and_reply(codec, turn_of(calls, content, thought), shown)
        if calls[0][0] not in codec.decode(reply):  # The template wrote the words as a turn of their own.
            prompt, reply = prompt_and_reply(codec, turn_of(calls, "", thought), shown)
        own = codec.decode(reply)
        thought, content = (each if each in own else "" for each in (thought, content))
        plan = plan_reply(codec, prompt, tools, "auto")
        # gpt-oss writes the words beside a call as its reasoning.
        if content and (block := plan.reply.reasoning) and own.startswith(block.opener + content):
            thought, content = content, ""
        for options in OUTPUT_OPTIONS:
            text = written_text(codec, prompt, plan, reply, **options)
            cuts = sorted(rng.choices(range(len(text) + 1), k=rng.choice([0, 5, len(text)])))
            found = parsed(plan, *(text[start:end] for start, end in pairwise([0, *cuts, len(text)])))
            if options.get("include_stop_str_in_output") and content:
                found = (found[0], found[1].removesuffix(codec.decode(reply[-1:])).rstrip(), found[2])
            assert json.dumps(found, sort_keys=True) == json.dumps((thought, content, calls), sort_keys=True), (
                text,
                found,
            )
        # A grammar allows words only before the calls, and only in the answer's own channel.
        if not content or (own.index(content) < own.index(calls[0][0]) and plan.answer.opening + content in own):
            for choice, strict in [("auto", True)] + [("required", False)] * (not content):
                held = plan_reply(codec, prompt, tools_of(SCHEMAS, strict=strict), choice)
                assert parsed(held, written_text(codec, prompt, held, reply)) == (thought, content, calls)
        seen |= {
            name for name, part in {"thought": thought, "content": content, "two calls": calls[1:]}.items() if part
        }
    return seen
