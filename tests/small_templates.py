"""A small template for each form of call and of reasoning."""

TURNS = """\
{%- macro marked(value) %}
{%- if value is string %}<|"|>{{ value }}<|"|>
{%- elif value is mapping %}{{ '{' }}
{%- for key, each in value | dictsort %}{{ ',' * (not loop.first) + key }}:{{ marked(each) }}{% endfor %}{{ '}' }}
{%- elif value is sequence %}[{% for each in value %}{{ ',' * (not loop.first) }}{{ marked(each) }}{% endfor %}]
{%- else %}{{ value | tojson }}{% endif %}
{%- endmacro %}
{%- macro pairs(values, separator='') %}
{%- for key, value in values.items() %}
{%- set text = value if value is string else value | tojson %}{{ separator * (not loop.first) }}{{ PAIR }}
{%- endfor %}
{%- endmacro %}
{%- if tools %}{{ '<|turn|>tools\\n' + tools | tojson + '<|end|>' }}{% endif %}
{%- for message in messages %}
{{- '<|turn|>' + message.role + '\\n' }}
{%- if message.reasoning_content %}{{ THOUGHT }}{% endif %}
{{- message.content or '' }}
{%- for call in message.tool_calls or [] %}
{%- set name, values = call.function.name, call.function.arguments %}{% set arguments = values | tojson %}{{ CALL }}
{%- endfor %}<|end|>
{%- endfor %}
{%- if add_generation_prompt %}{{ '<|turn|>assistant\\n' + START }}{% endif %}"""
OBJECT = """ '{"name": "' + name + '", "arguments": ' + arguments """
LISTED = "('OPEN[' if loop.first else ', ') + {} + (']' if loop.last else '')"
PYTHON = LISTED.format("name + '(' + pairs(values, ', ') + ')'")
BLOCK = "'<tool_call>' + name + '\\n' + pairs(values) + '</tool_call>'"
# Each form's call, and its pair of a key and a value.
FORMS = {
    "tags": (f"""('' if loop.first else '\\n') + '<tool_call>\\n' + {OBJECT} + '}}\\n</tool_call>'""", "''"),
    "bare": (
        """ '{"name": "' + name + '", "parameters": ' + arguments + '}' if loop.first else raise_exception('1')""",
        "''",
    ),
    "list": (LISTED.format(f"""{OBJECT} + ', "id": "' + call.id + '"}}'""").replace("OPEN", "[TOOL_CALLS]"), "''"),
    "markers": ("'[TOOL_CALLS]' + name + '[CALL_ID]' + call.id + '[ARGS]' + arguments", "''"),
    "keyed": (LISTED.format(""" '{"' + name + '": ' + arguments + '}'""").replace("OPEN", "[TOOL_CALLS]"), "''"),
    "indented": ("'<tool_call>' + {'args': values, 'tool': name} | tojson(indent=2) + '</tool_call>'", "''"),
    "indexed": ("'<tool_call>fn.' + name + ':' ~ loop.index0 ~ '[ARGS]' + arguments + '</tool_call>'", "''"),
    "dict": ("'<tool_call>' + name + ' ' ~ values ~ '</tool_call>'", "''"),
    "lines": (BLOCK, "'<parameter=' + key + '>\\n' + text + '\\n</parameter>\\n'"),
    "typed": (BLOCK, """'<p key="' + key + '" raw="' ~ (value is string) ~ '">' + text + '</p>\\n'"""),
    "elements": (BLOCK, "'<' + key + '>' + text + '</' + key + '>\\n'"),
    "cdata": (
        BLOCK,
        "'<p=' + key + '>' + ('<![CDATA[' + text + ']]>' if '<' in text and value is string else text) + '</p>'",
    ),
    "marked": ("'<tool_call>call:' + name + marked(values) + '</tool_call>'", "''"),
    "python": (PYTHON.replace("OPEN", "[TOOL_CALLS]"), "key + '=' + ('%r' % (value,))"),
    "unquoted": (PYTHON.replace("OPEN", ""), "key + '=' ~ value"),
    "escaping": (BLOCK, "'<p=' + key + '>' + text.replace('<', '&lt;') + '</p>'"),
    "unknown": (BLOCK, "text + '\\n'"),
}
UNREADABLE = ("escaping", "unknown")
MARKERS = ("<tool_call>", "</tool_call>", "[TOOL_CALLS]", "[CALL_ID]", "[ARGS]", "<think>", "</think>", '<|"|>')
CHANNELS = """\
{%- if tools %}<|turn|>tools<|body|>{{ tools | tojson }}<|next|>{% endif %}
{%- for m in messages %}
{%- if m.thinking %}<|turn|>assistant<|channel|>analysis<|body|>{{ m.thinking }}<|next|>{% endif %}
{%- if m.tool_calls %}{% set f = m.tool_calls[0].function -%}
<|turn|>assistant to=functions.{{ f.name }}<|channel|>commentary json<|body|>{{ f.arguments | tojson }}<|end|>
{%- elif m.role == 'assistant' %}<|turn|>assistant<|channel|>final<|body|>{{ m.content }}<|end|>
{%- else %}<|turn|>{{ m.role }}<|body|>{{ m.content }}<|next|>{% endif %}
{%- endfor %}
{%- if add_generation_prompt %}<|turn|>assistant{% endif %}"""
CHANNEL_MARKERS = ("<|channel|>", "<|body|>", "<|next|>", "<|constrain|>")


def template_of(form, thinks=False, start="''"):
    thought = "'<think>\\n' + message.reasoning_content + '\\n</think>\\n\\n'" if thinks else "''"
    call, pair = FORMS[form]
    return (
        TURNS.replace("THOUGHT", thought).replace("START", start).replace("PAIR", pair).replace("{{ CALL", "{{ " + call)
    )
