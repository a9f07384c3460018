"""The configs must name every token that ends a generation. Most engines read one file, and none the template."""

from tokenseam.audit.checked_model import CheckedModel
from tokenseam.audit.corpus import ANSWER, ANSWERED, FOLLOW_UP, FOLLOWED_UP, shown
from tokenseam.audit.model.markers import unknown_markers
from tokenseam.audit.probes import Evidence, Finding, Findings, Repair, RepairedFiles, Skip, probe

_STOP_IDS = "the stop ids"
# This goes before a template. Jinja drops the newline after each tag, so it writes nothing of its own.
_CLOSE_ANSWERS = """\
{# Each answer ends with the stop token. #}
{% set closed = namespace(messages=[]) %}
{% for each in messages %}
{% set is_answer = each.role == 'assistant' and each.content is string and not each.tool_calls %}
{% set each = {'role': each.role, 'content': each.content ~ eos_token} if is_answer else each %}
{% set closed.messages = closed.messages + [each] %}
{% endfor %}
{% set messages = closed.messages %}
"""


@probe("eos-missing", _STOP_IDS)
def missing(model: CheckedModel) -> Findings:
    declared, known = model.declared_stops, list(model.codec.stop_sources)
    if not declared:
        yield Finding(
            "error",
            "No end-of-sequence token is named by generation_config.json, config.json, the tokenizer's configs, "
            "rt_info or GGUF metadata. Every generation runs on to its limit.",
            Evidence(_STOP_IDS, model.tokens(known) if known else "at least one", "none"),
            _how_to_stop(model) if known else "Name the model's with --eos-token, and add --fix to write it down.",
            _stop_on_all(model) if known else None,
        )
    elif list(declared) == [model.files.vocabulary_file] and not model.files.vocabulary.mistral_tokenizer:
        yield Finding(
            "warning",
            f"No config names an end-of-sequence token, which only the kind of {model.files.vocabulary_file} implies. "
            "An engine that reads the configs never stops, or stops on an id of its own, such as 2.",
            Evidence(_STOP_IDS, model.tokens(known), "none"),
            _how_to_stop(model),
            _stop_on_all(model),
        )


@probe("eos-missing", "stop tokens that the vocabulary lacks")
def unknown(model: CheckedModel) -> Findings:
    files, known = model.files, list(model.codec.stop_sources)
    configs = {"generation_config.json": files.generation_config, "config.json": files.model.config("config.json")}
    given = {file: config["eos_token_id"] for file, config in configs.items() if config.get("eos_token_id") is not None}
    listed = [(file, each) for file, ids in given.items() for each in (ids if isinstance(ids, list) else [ids])]
    wrong = [(file, each) for file, each in listed if not files.is_id(each)]
    wrong += [(file, each) for file, each in files.config.eos_tokens.items() if files.id_of(each) is None]
    for file, value in dict(reversed(wrong)).items():
        # This is still a warning where generation_config.json overrides it, since converters read config.json.
        is_outranked = file == "config.json" and bool(files.generation_config)
        yield Finding(
            "warning" if is_outranked else "error",
            f"{file} names {value!r:.80} as end of sequence, which is no token of this vocabulary. The model cannot "
            "write it, so an engine that waits for it never stops.",
            Evidence(file, model.tokens(known) if known else "a token", f"{value!r:.80}"),
            f"Name the model's own in {file}.",
            _stop_on_all(model) if known and not is_outranked else None,
        )


@probe("eos-conflict", _STOP_IDS)
def conflict(model: CheckedModel) -> Findings:
    """generation_config.json may list more stop ids than the other files, since engines prefer it."""
    declared = model.declared_stops
    if not declared:
        raise Skip("no file names a stop id")
    leader = next((file for file in ("generation_config.json", "config.json") if file in declared), min(declared))
    union = model.declared_stop_ids
    if set(union) != set(declared[leader]):
        yield Finding(
            "warning",
            "The files disagree about the end of sequence: "
            + "; ".join(f"{file} has {model.named(ids)}" for file, ids in declared.items())
            + ". Each engine reads some of them, so a reply that ends in one runs on in another.",
            Evidence(f"{_STOP_IDS} in {leader}", model.tokens(union), model.tokens(declared[leader])),
            _how_to_stop(model),
            _stop_on_all(model),
        )


@probe("eos-end-of-turn", "the token that closes a turn")
def end_of_turn(model: CheckedModel) -> Findings:
    model.render(ANSWERED, False)
    declared, last = model.declared_stop_ids, model.end_of_turn
    if model.codec.end_of_answer is not None:
        return  # An engine must not stop on it, so the model has to end its turn with a token that the configs name.
    if last is None:
        yield from _open_turn(model)
    elif last not in declared:
        yield Finding(
            # llama.cpp also stops on the usual spellings of an end of turn.
            "warning" if model.is_gguf else "error",
            f"The chat template closes the assistant's turn with {model.named([last])}, which no config stops on. "
            "Replies run on into invented turns" + (", unless the engine knows that token." if model.is_gguf else "."),
            Evidence(
                f"{_STOP_IDS} after {shown(ANSWERED)}",
                model.tokens([*declared, last]),
                model.tokens(declared) if declared else "none",
            ),
            _how_to_stop(model),
            _stop_on_all(model),
        )


def _open_turn(model: CheckedModel) -> Findings:
    """No token of its own closes a turn. That is sound if a stop token opens the next one, as in GLM."""
    whole, stops = model.render(ANSWERED, False), model.stop_ids
    if ANSWER not in whole or not stops:
        raise Skip("the chat template leaves out the assistant's message" if stops else "no file names a stop id")
    after = whole.rpartition(ANSWER)[2] + model.render(FOLLOWED_UP).rpartition(ANSWER)[2].partition(FOLLOW_UP)[0]
    if any(model.files.spelling_of(token) in after for token in stops):
        return
    if model.declared_format:
        raise Skip("the chat format that the configs declare writes no token after an answer")
    if unknown_markers(model):
        raise Skip("the chat template writes markers that the vocabulary lacks")
    eos = model.files.id_of(model.files.named.get("eos_token"))
    token = eos if eos is not None and eos in stops else stops[0]

    def close_answers(repaired: RepairedFiles) -> None:
        if not repaired.templates["default"].startswith(_CLOSE_ANSWERS):
            repaired.templates["default"] = _CLOSE_ANSWERS + repaired.templates["default"]

    ending = ANSWER + whole.rpartition(ANSWER)[2]
    closed = ending.replace(ANSWER, ANSWER + model.files.spelling_of(token))
    yield Finding(
        "error",
        "The chat template writes no stop token after the assistant's answer. A model that is trained on its chats "
        "never learns to stop, and replies run on into invented turns.",
        Evidence(f"the end of {shown(ANSWERED)}", model.tokens_of(closed), model.tokens_of(ending)),
        f"Train with {model.named([token])} after each answer. If the trainer added it, add --skip eos-end-of-turn. "
        "Otherwise have the template write it, and train again.",
        close_answers if token == eos else None,
    )


def _how_to_stop(model: CheckedModel) -> str:
    ids = model.stop_ids
    if model.is_gguf:
        return f"Convert the model again with eos_token_id {ids[0]}, or set tokenizer.ggml.eot_token_id to it."
    return f"Set eos_token_id to {ids} in generation_config.json, or send vLLM those as stop_token_ids."


def _stop_on_all(model: CheckedModel) -> Repair:
    def repair(repaired: RepairedFiles) -> None:
        files, ids = model.files, model.stop_ids
        repaired.generation_config["eos_token_id"] = ids if len(ids) > 1 else ids[0]
        # A valid eos_token is kept, since templates write it.
        if files.id_of(files.config.named.get("eos_token")) is None:
            repaired.tokenizer_config["eos_token"] = files.spelling_of(ids[0])

    return repair
