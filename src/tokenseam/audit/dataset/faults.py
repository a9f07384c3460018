"""The faults that a row can have. Each message follows a count of rows."""

from typing import NamedTuple

from tokenseam.audit.probes import Evidence, Severity


class Fault(NamedTuple):
    code: str
    severity: Severity
    message: str
    fix: str


Found = tuple[Fault, Evidence]

_TOKENIZE = "Tokenize the chats with `tokenseam tokens MODEL --dataset FILE --output ROWS.jsonl`, and train on that."

UNREADABLE = Fault("data-row", "error", "the row cannot be read.", "Correct or delete each such row.")
REFUSED = Fault(
    "data-template", "error", "the row cannot be encoded for this model.", "Correct or delete each such row."
)
OTHER_FORMAT = Fault(
    "data-template",
    "error",
    "the chat is not laid out as the model's template writes it. The model learns one format and is served another.",
    _TOKENIZE,
)
OTHER_IDS = Fault(
    "data-template",
    "error",
    "the ids are not those that the model's vocabulary gives their text, as when another tokenizer made them.",
    _TOKENIZE,
)
STOP_MISSING = Fault(
    "data-stop", "error", "the learned text ends with no stop id. The model will not learn to stop.", _TOKENIZE
)
STOP_MASKED = Fault(
    "data-stop",
    "error",
    "the stop id after an answer is not learned. The model will not learn to stop.",
    f"Mask padding by its position, and not by its id. Or: {_TOKENIZE}",
)
STOP_UNWRITTEN = Fault(
    "data-stop",
    "error",
    "the chat template ends the last answer with no stop id, so a trainer that applies it teaches none.",
    _TOKENIZE,
)
BOS_DOUBLED = Fault(
    "data-bos",
    "error",
    "the ids start with BOS twice, and the model is served one.",
    "Encode text that already starts with BOS with add_special_tokens=False, or take BOS out of the text.",
)
BOS_MISSING = Fault("data-bos", "error", "the ids lack the BOS that the model is served.", _TOKENIZE)
NOTHING_LEARNED = Fault(
    "data-labels",
    "error",
    "no token is learned.",
    "Give each row an answer, from the role `assistant` in a chat. If its mask is all zeros: " + _TOKENIZE,
)
OTHER_LABELS = Fault(
    "data-labels",
    "error",
    "a label is not the id at its position. Trainers shift the labels themselves.",
    "Copy input_ids to labels unshifted, with -100 where nothing is learned.",
)
CUT = Fault(
    "data-length",
    "error",
    "an answer is cut at --max-length, and loses its stop id.",
    "Raise the trainer's length, or leave these rows out. `tokenseam tokens MODEL --dataset FILE` shows the lengths.",
)
AUTO_TOKENIZER = Fault(
    "data-tokenizer",
    "warning",
    "AutoTokenizer, which most trainers use, gives other ids than the model's vocabulary file does.",
    _TOKENIZE,
)
CONTROL_TEXT = Fault(
    "data-control-text",
    "warning",
    "the text spells a control token. Most trainers encode it as that token, which can end a turn or forge one.",
    f"Remove it. Or, to keep it as text in a chat: {_TOKENIZE}",
)
PROMPT_LEARNED = Fault(
    "data-prompt-labels",
    "warning",
    "the prompt is learned too, so the model learns to write the user's part.",
    _TOKENIZE,
)
UNKNOWN_ROLE = Fault(
    "data-role",
    "warning",
    "a message has a role that the chat template does not know. Only the assistant's messages are learned.",
    "Rename the role.",
)
EMPTY_ANSWER = Fault(
    "data-empty-answer", "warning", "an answer is empty, which teaches the model to say nothing.", "Fill it in."
)
