"""A client is told of the parts of its schemas that are not enforced."""

import pytest

HEADER = "x-schema-warning"
ASKED = [{"role": "user", "content": "Hi"}]


@pytest.fixture(autouse=True)
def _model_has_a_text(model):
    model.says("Hi")


def with_a_set(name):
    return {"type": "object", "properties": {name: {"type": "array", "uniqueItems": True}}}


def requests(schema):
    form = {"name": "f", "schema": schema}
    chat = {"messages": ASKED, "max_tokens": 1}
    function = {"type": "function", "function": {"name": "f", "parameters": schema}}
    return [
        ("chat/completions", chat | {"response_format": {"type": "json_schema", "json_schema": form}}),
        ("chat/completions", chat | {"tools": [function], "tool_choice": "required"}),
        ("completions", {"prompt": "Hi", "max_tokens": 1, "structured_outputs": {"json": schema}}),
        ("responses", {"input": "Hi", "max_output_tokens": 16, "text": {"format": form | {"type": "json_schema"}}}),
        ("messages", chat | {"tools": [{"name": "f", "input_schema": schema}], "tool_choice": {"type": "any"}}),
    ]


@pytest.mark.parametrize("stream", [False, True])
def test_every_response_names_the_parts_of_its_own_request(served, stream):
    for schema, count in ((with_a_set("é\r\n"), 1), ({"type": "object"}, 0)):
        for path, body in requests(schema):
            response = served.http.post(f"/v1/{path}", json=body | {"stream": stream})
            assert response.status_code == 200, response.text
            assert response.headers.get(HEADER, "").count(r"uniqueItems in '\xe9\r\n'") == count, path
            assert (HEADER in response.headers) == bool(count)


def test_the_header_stays_small(served):
    tools = [{"type": "function", "function": {"name": f"f{n}", "parameters": with_a_set("a")}} for n in range(20)]
    body = {"messages": ASKED, "max_tokens": 1, "tools": tools, "tool_choice": "required"}
    warning = served.http.post("/v1/chat/completions", json=body).raise_for_status().headers[HEADER]
    assert (len(warning), warning[-3:]) == (2000, "...")
