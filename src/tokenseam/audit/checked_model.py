"""The model under check: its codec, and how other engines such as transformers read its files."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from datetime import datetime
from functools import cached_property

from tokenseam.audit.corpus import ANSWER, ANSWERED, FOLLOW_UP, FOLLOWED_UP, Messages
from tokenseam.audit.probes import Skip, Tokens
from tokenseam.checkpoint.files import Checkpoint
from tokenseam.checkpoint.gguf_header import read_gguf
from tokenseam.checkpoint.gguf_metadata import own_gguf_file
from tokenseam.checkpoint.gguf_names import is_gguf
from tokenseam.checkpoint.lora import ADAPTER_CONFIG, open_model
from tokenseam.errors import TokenseamError
from tokenseam.params import EosTokens
from tokenseam.text.chat.builtin import builtin_template, identified_template
from tokenseam.text.chat.messages import read_chat
from tokenseam.text.chat.sources import Templates, given_templates, own_templates
from tokenseam.text.chat.template import ChatTemplate
from tokenseam.text.codec import Codec
from tokenseam.text.formats.registry import vocabulary_files
from tokenseam.text.model_files import ModelFiles, read_model_files
from tokenseam.text.stop_ids import END_OF_TURN, GIVEN, LLAMA_CPP

# The date is fixed, so that templates that write it give the same text each time.
_TODAY = datetime(2025, 1, 31)
_SOURCES_BESIDES_FILES = (END_OF_TURN, GIVEN, LLAMA_CPP)


class CheckedModel:
    def __init__(self, files: ModelFiles, chat_template: str | None = None, eos_token: EosTokens = None) -> None:
        self.files, self.name = files, files.model.name
        self._options = chat_template, eos_token
        self.is_template_given = chat_template is not None
        self.templates = None if chat_template is None else given_templates(files, chat_template)
        """The user's templates, else those that the model ships. tokenseam's built-in fallbacks do not count."""
        self.template_error: str | None = None
        declared = identified_template(files)
        self.declared_format = Templates({"default": declared[0]}, declared[1]) if declared else None
        self._template: ChatTemplate | None = None
        try:
            if self.templates is None and (own := own_templates(files)) != self.declared_format:
                self.templates = own
            if self.templates:
                self._template = ChatTemplate(self.templates, files.named)
                for name in self.templates.by_name:
                    self._template.compiled(name)
        except TokenseamError as error:
            self.template_error = str(error)
        self.codec = Codec(files, None if self.template_error else chat_template, eos_token)

    @property
    def is_gguf(self) -> bool:
        return is_gguf(self.files.vocabulary_file)

    @property
    def gguf_file(self) -> str | None:
        """The model's GGUF file, even where --tokenizer names another vocabulary."""
        return own_gguf_file(self.files.model)

    @property
    def is_adapter(self) -> bool:
        return ADAPTER_CONFIG in self.files.model.files

    def as_compared_with(self, source: "CheckedModel") -> "CheckedModel":
        """The model by its own files, if --tokenizer has hidden a GGUF file's or put the source's in their place."""
        files = self.files
        if self.gguf_file:
            is_hidden = files.vocabulary_file != self.gguf_file or files.source is not files.model
        else:
            is_hidden = files.source is not files.model and _is_same_folder(files.source, source.files.source)
        if not is_hidden:
            return self
        try:
            return CheckedModel(read_model_files(files.model), *self._options)
        except TokenseamError as error:
            raise TokenseamError(
                f"--against compares the vocabulary of {self.name} itself, which is missing or cannot be read: "
                "leave --against out, or leave --tokenizer out to see why"
            ) from error

    @cached_property
    def end_of_turn(self) -> int | None:
        """The id that closes the assistant's turn. Of several, as in Command R7B, one that a config stops on wins."""
        first = next((token for token, sources in self.codec.stop_sources.items() if END_OF_TURN in sources), None)
        if first is not None and first not in self.declared_stop_ids:
            with suppress(Skip, TokenseamError):
                # The token must close earlier turns too. Phi-3 writes its EOS only after the last one.
                last = self.render(ANSWERED, False).rpartition(ANSWER)[2]
                earlier = self.render(FOLLOWED_UP).rpartition(ANSWER)[2].partition(FOLLOW_UP)[0]
                for token in self.declared_stop_ids:
                    if all(self.files.spelling_of(token) in text for text in (last, earlier)):
                        return token
        return first

    @property
    def stop_ids(self) -> list[int]:
        """The ids that an engine must stop on. The end of turn comes first, for engines that keep one id."""
        named = [token for token, sources in self.codec.stop_sources.items() if sources != [END_OF_TURN]]
        return list(dict.fromkeys(token for token in (self.end_of_turn, *named) if token is not None))

    @property
    def declared_stop_ids(self) -> list[int]:
        return list(dict.fromkeys(token for ids in self.declared_stops.values() for token in ids))

    @property
    def declared_stops(self) -> dict[str, list[int]]:
        """The stop ids by the file that names them."""
        by_file: dict[str, list[int]] = {}
        for token, sources in self.codec.stop_sources.items():
            for source in sources:
                if source not in _SOURCES_BESIDES_FILES:
                    by_file.setdefault(source, []).append(token)
        return by_file

    def encode(self, text: str) -> list[int]:
        """Encode without adding BOS or EOS."""
        return self.codec.encode(text, False)

    @cached_property
    def why_no_encoder(self) -> str | None:
        """Why the vocabulary cannot encode, less the advice to borrow another, which is no use in a comparison."""
        try:
            self.encode("a")
        except TokenseamError as error:
            return str(error).partition("; or ")[0]
        return None

    def added_bos(self) -> list[int]:
        """The ids that the tokenizer puts before plain text."""
        self.encode("a")  # This raises for a vocabulary that cannot encode, which skips the probe.
        return list(self.files.vocabulary.prefix_ids)

    def render(self, messages: Messages, prompted: bool = True, templates: Templates | None = None) -> str:
        """Render as transformers does, with no check for a lost message or for content that spells a marker."""
        template = ChatTemplate(templates, self.files.named) if templates else self.require_template()
        return template.render(read_chat(messages, None, prompted, template_kwargs={"now": _TODAY}))

    def require_template(self) -> ChatTemplate:
        if self.template_error:
            raise Skip("the chat template cannot be used")
        if self._template is None:
            raise Skip("the model has no chat template")
        return self._template

    def chat_ids(self, messages: Messages, now: datetime = _TODAY) -> list[int]:
        """The correct ids of a chat, as tokenseam encodes it."""
        return self.codec.encode_chat(messages, template_kwargs={"now": now})

    def chat_text(self, messages: Messages, now: datetime = _TODAY) -> str:
        """The text of `chat_ids`, which needs no encoder where there is a template."""
        return self.codec.render_chat(messages, template_kwargs={"now": now})

    def as_chatml(self, messages: Messages) -> str:
        return self.render(messages, True, Templates({"default": builtin_template("chatml", self.files)}, "ChatML"))

    def tokens(self, ids: Sequence[int]) -> Tokens:
        return Tokens(list(ids), list(map(self.codec.table.bytes_of, ids)))

    def tokens_of(self, text: str) -> Tokens | str:
        """The text's tokens as evidence, or the text itself if the vocabulary cannot encode."""
        try:
            return self.tokens(self.encode(text))
        except TokenseamError:
            return repr(text)

    def named(self, ids: Sequence[int]) -> str:
        return ", ".join(self.tokens(ids).labels())


def _is_same_folder(one: Checkpoint, other: Checkpoint) -> bool:
    shared = set(vocabulary_files(one)) & set(vocabulary_files(other))
    return any(one.path(file).samefile(other.path(file)) for file in shared)


def open_checked_model(
    model: str,
    revision: str | None = None,
    tokenizer: str | None = None,
    chat_template: str | None = None,
    eos_token: EosTokens = None,
    base: str | None = None,
) -> CheckedModel:
    checkpoint = open_model(model, revision, base)
    gguf = frozenset(filter(is_gguf, checkpoint.files))
    if vocabulary_files(checkpoint) and tokenizer not in gguf:
        # GGUF files beside a model are not its own files. model/mismatch.py compares those on disk with it.
        checkpoint = replace(checkpoint, files=checkpoint.files - gguf)
    elif gguf and checkpoint.commit is not None:
        from tokenseam.checkpoint.gguf_on_hub import with_headers_only

        checkpoint = with_headers_only(checkpoint)
    elif file := own_gguf_file(checkpoint):
        # The vocabulary needs only the first shard, but any may be missing or cut short.
        read_gguf(checkpoint, file)
    return CheckedModel(read_model_files(checkpoint, tokenizer), chat_template, eos_token)
