"""A scripted model that reasons and calls tools, and a few chats for it."""

import json

from serving import Script

TEMPLATE = (
    "{% if tools %}<|system|>{{ tools | tojson }}<|end|>{% endif %}{% for message in messages %}"
    "{{ {'assistant': '<|assistant|>', 'system': '<|system|>'}.get(message.role, '<|user|>') }}"
    "{{ 'tool: ' if message.role == 'tool' }}"
    "{% if message.reasoning_content %}<think>{{ message.reasoning_content }}</think>{% endif %}"
    "{{ message.content or '' }}{% for call in message.tool_calls or [] %}"
    '<tool_call>{"name": "{{ call.function.name }}", "arguments": {{ call.function.arguments | tojson }}}</tool_call>'
    "{% endfor %}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}<|assistant|>{% if thinking %}<think>{% endif %}{% endif %}"
)
CITY = {"type": "object", "properties": {"city": {"enum": ["Oslo", "Lima"]}}, "required": ["city"]}
QUESTION = [{"role": "user", "content": "Oslo?"}]


def call_of(name, **arguments):
    return f'<tool_call>{{"name": "{name}", "arguments": {json.dumps(arguments)}}}</tool_call>'


OSLO, LIMA = call_of("weather", city="Oslo"), call_of("time", city="Lima")


class ToolModel(Script):
    """Writes one text, and another once the chat holds a tool's result. `prompt` is the last prompt that it ran."""

    def says(self, text, after_a_result=None):
        self._texts = text, text if after_a_result is None else after_a_result

    def __call__(self, ids):
        before, cue, _ = self.codec.decode(ids).rpartition(self.cue)
        self.prompt, self.text = before + cue, self._texts["<|user|>tool: " in before]
        # The gap is so wide that no client's default temperature leaves the script.
        return super().__call__(ids) * 10


def events_of(response):
    """The data of a stream whose events are named. Each name must be the type in its data."""
    assert response.status_code == 200, response.text
    events = []
    for text in response.text.removesuffix("\n\n").split("\n\n"):
        name, data = text.split("\n")
        events.append(json.loads(data.removeprefix("data: ")))
        assert name == f"event: {events[-1]['type']}"
    return events
