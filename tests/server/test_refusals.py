"""Bad requests: each gets its status, OpenAI's error shape and a message that names the cause."""

import json
from codecs import BOM_UTF8

import pytest
from byte_model import SIZE
from openai import NotFoundError

from tokenseam.server.limits import MAX_BODY_BYTES, MAX_NESTING

COMPLETIONS, CHAT = "/v1/completions", "/v1/chat/completions"
VALID = {
    COMPLETIONS: {"prompt": "a", "max_tokens": 2},
    CHAT: {"messages": [{"role": "user", "content": "a"}], "max_tokens": 2},
    "/tokenize": {"prompt": "a"},
    "/detokenize": {"tokens": [97]},
}
TOO_MUCH_TEXT = "characters, and may have 500,000"
JSON = {"content-type": "application/json"}


def refusal(response, status=400):
    assert response.status_code == status, response.text
    error = response.json()["error"]
    assert error.keys() == {"message", "type", "param", "code"}
    assert len(error["message"]) < 700
    return error["message"]


@pytest.mark.parametrize("path", [COMPLETIONS, CHAT])
@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"temprature": 1}, "did you mean temperature?"),
        ({"x" * 100_000: 1}, "is not supported"),
        ({"typical_p": 0.5}, "'typical_p' is not supported"),
        ({"truncate_prompt_tokens": 0}, "truncate_prompt_tokens: must be a number of tokens"),
        ({"repeat_penalty": 1.1, "repetition_penalty": 1.2}, "differ"),
        ({"max_tokens": -2}, "max_tokens must be a whole number"),
        ({"guided_json": {}}, "use structured_outputs.json"),
        ({"chat_template": "{{ 1 }}"}, "--chat-template"),
        ({"priority": 3}, "'priority' is not supported"),
        ({"temperature": "1"}, "temperature: input should be a valid number"),
        ({"temperature": -1}, "temperature must be a number from 0"),
        ({"n": 129}, "n: input should be less than or equal to 128"),
        ({"best_of": 3}, "best_of"),
        ({"use_beam_search": True, "temperature": 0.5}, "does not sample"),
        ({"stop": ["a"] * 65}, "stop: must be a string or up to 64"),
        ({"stop": "a" * 1025}, "at most 1024 characters"),
        ({"bad_words": ["a"] * 10_001}, "bad_words: list should have at most 10000"),
        ({"bad_words": [" "]}, "blank entry"),
        ({"logit_bias": {"a": 1}}, "logit_bias: must be a map of token ids"),
        ({"logit_bias": {str(SIZE): 1}}, "outside the vocabulary"),
        ({"stream_options": {"usage": True}}, "'usage' is not supported"),
        ({"response_format": {"type": "json_schema"}}, "json_schema"),
        ({"response_format": {"type": "json_object"}, "structured_outputs": {"regex": "a"}}, "drop one"),
        ({"structured_outputs": {"regex": "("}}, "structured_outputs"),
        ({"structured_outputs": {}}, "exactly one"),
    ],
)
def test_bad_generation_options(random_server, path, fields, cause):
    assert cause in refusal(random_server.http.post(path, json=VALID[path] | fields))


@pytest.mark.parametrize(
    ("path", "fields", "cause"),
    [
        (COMPLETIONS, {"prompt": None}, "prompt: field required"),
        (COMPLETIONS, {"prompt": []}, "no tokens"),
        (COMPLETIONS, {"prompt": [1, "a"]}, "prompt: must be text"),
        (COMPLETIONS, {"prompt": [SIZE]}, "outside the vocabulary"),
        (COMPLETIONS, {"prompt": [[1], [-1]]}, "outside the vocabulary"),
        (COMPLETIONS, {"prompt": ["a"] * 9, "n": 128}, "1152 sequences"),
        (COMPLETIONS, {"prompt": [1] * 2000, "n": 128, "echo": True, "logprobs": 20}, "would repeat 5,376,000"),
        (COMPLETIONS, {"prompt": ["a"] * 1025}, "up to 1024"),
        (COMPLETIONS, {"prompt": "a" * 500_001}, "500,001 characters"),
        (COMPLETIONS, {"prompt": ["a"] * 1000, "allowed_token_ids": [1] * 4000}, "send fewer prompts"),
        (COMPLETIONS, {"prompt": ["a"] * 1000, "structured_outputs": {"regex": "a" * 8000}}, "send fewer prompts"),
        (
            CHAT,
            {"messages": [{"role": "user", "content": [{"type": "text", "text": "a" * 300_000}] * 2}]},
            TOO_MUCH_TEXT,
        ),
        (CHAT, {"messages": [{"role": "assistant", "reasoning_content": "a" * 500_000}]}, TOO_MUCH_TEXT),
        (CHAT, {"tools": [{"function": {"name": "f", "description": "a" * 500_000}}]}, TOO_MUCH_TEXT),
        (CHAT, {"documents": [{"text": "a" * 500_000}]}, TOO_MUCH_TEXT),
        (CHAT, {"chat_template_kwargs": {"notes": [[]] * 200_000}}, TOO_MUCH_TEXT),
        (CHAT, {"documents": [{"text": "a"}]}, "documents"),
        (COMPLETIONS, {"logprobs": 21}, "logprobs"),
        (COMPLETIONS, {"suffix": "end"}, "'suffix' is not supported"),
        (CHAT, {"messages": []}, "messages: list should have at least 1"),
        (CHAT, {"messages": [{"content": "a"}]}, "messages[0].role: field required"),
        (CHAT, {"messages": [{"role": "user", "content": 5}]}, "messages[0].content: must be text"),
        (CHAT, {"top_logprobs": 2}, "needs logprobs"),
        (CHAT, {"max_completion_tokens": 3}, "differ"),
        (CHAT, {"chat_template_kwargs": {"chat_template": "x"}}, "cannot bring its own template"),
        (CHAT, {"chat_template_kwargs": {"messages": []}}, "messages"),
        (CHAT, {"continue_final_message": True, "add_generation_prompt": True}, "drop one"),
        (CHAT, {"reasoning_effort": "extra_high"}, "reasoning_effort 'extra_high' is unknown: use none,"),
        (CHAT, {"tool_choice": "required"}, "no tools"),
        (CHAT, {"functions": [{"name": "f"}]}, "use tools"),
        (CHAT, {"modalities": ["audio"]}, "'modalities' is not supported"),
        ("/tokenize", {"prompt": None}, "either prompt or messages"),
        ("/tokenize", {"messages": VALID[CHAT]["messages"]}, "either prompt or messages"),
        ("/tokenize", {"tools": [{}]}, "works with messages"),
        ("/tokenize", {"chat_template": "x"}, "--chat-template"),
        ("/detokenize", {"tokens": [SIZE]}, "outside the vocabulary"),
        ("/detokenize", {"tokens": [-1]}, "outside the vocabulary"),
    ],
)
def test_bad_fields_of_one_route(random_server, path, fields, cause):
    assert cause in refusal(random_server.http.post(path, json=VALID[path] | fields))


def test_fields_that_change_nothing_are_accepted(random_server):
    harmless = {"user": "u", "store": False, "metadata": {"a": "b"}, "service_tier": "auto", "prompt_cache_key": "k"}
    harmless |= {"stop": None, "tools": [], "audio": None, "modalities": ["text"], "best_of": 1, "logit_bias": {}}
    harmless |= {"response_format": {"type": "text"}, "stream_options": {"include_obfuscation": False}, "top_k": -1}
    plain, padded = (random_server.http.post(CHAT, json=VALID[CHAT] | {"seed": 1} | more) for more in ({}, harmless))
    assert padded.json()["choices"] == plain.json()["choices"]


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        (b"", "the request body: field required"),
        (b"[]", "must be a JSON object"),
        (b'{"prompt": ', "not valid JSON"),
        (b'{"prompt": "\xff"}', "not valid JSON in UTF-8"),
        ('{"prompt": "a"}'.encode("utf-16"), "not valid JSON in UTF-8"),
        (b'{"prompt": "\\ud800"}', "not valid JSON"),
        (b'{"prompt": "a", "temperature": NaN}', "not valid JSON"),
        (b'{"prompt": "a", "temperature": 1e999}', "temperature"),
        pytest.param(b"[" * 1_000_000, "nests more than 64", id="deep"),
    ],
)
def test_bad_bodies(random_server, body, cause):
    assert cause in refusal(random_server.http.post(COMPLETIONS, content=body, headers=JSON))


def test_a_body_saved_on_windows_is_read(random_server):
    body = BOM_UTF8 + b'{\r\n"prompt": "a"\r\n}\r\n'
    headers = {"content-type": "Application/JSON; charset=utf-8"}
    assert random_server.http.post("/tokenize", content=body, headers=headers).json()["count"] == 2


def test_nesting_is_allowed_up_to_the_limit(random_server):
    def nested(depth):
        return random_server.http.post(CHAT, json=VALID[CHAT] | {"metadata": json.loads("[" * depth + "]" * depth)})

    assert nested(MAX_NESTING - 1).status_code == 200
    assert "nests" in refusal(nested(MAX_NESTING))


def test_size_is_allowed_up_to_the_limit_whether_declared_or_not(random_server):
    body = b'{"prompt": "a"}'.ljust(MAX_BODY_BYTES)
    assert random_server.http.post("/tokenize", content=body, headers=JSON).status_code == 200
    for content in (body + b" ", iter([body, b" "])):
        assert "4,194,304 bytes" in refusal(random_server.http.post("/tokenize", content=content, headers=JSON), 413)


@pytest.mark.parametrize("headers", [{}, {"content-type": "text/plain"}])
def test_a_body_that_any_web_page_could_send_is_refused(random_server, headers):
    response = random_server.http.post(COMPLETIONS, content=json.dumps(VALID[COMPLETIONS]), headers=headers)
    assert "Content-Type: application/json" in refusal(response, 415)


@pytest.mark.parametrize("path", VALID)
def test_another_model_is_not_found(random_server, path):
    assert "ask for 'fake'" in refusal(random_server.http.post(path, json=VALID[path] | {"model": "other"}), 404)


def test_unknown_routes_and_methods(random_server):
    with pytest.raises(NotFoundError, match="/v1/embeddings"):
        random_server.openai.embeddings.create(model="fake", input="a")
    assert "GET /v1/completions" in refusal(random_server.http.get(COMPLETIONS), 405)
