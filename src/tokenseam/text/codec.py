"""`Codec`: everything that turns one model's text into ids and back."""

import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from functools import cached_property, partial
from typing import Any, TypeVar

from tokenseam.checkpoint.files import Checkpoint
from tokenseam.checkpoint.lora import open_model
from tokenseam.errors import TokenseamError, first_line
from tokenseam.params import EosTokens, Location
from tokenseam.text.chat.declared import declared_reasoning
from tokenseam.text.chat.escaping import MarkerEscaper, control_ids
from tokenseam.text.chat.marked_text import TextMarker
from tokenseam.text.chat.messages import Chat, Message, checked_text, read_chat
from tokenseam.text.chat.mistral import encode_mistral_chat, mistral_turns
from tokenseam.text.chat.sources import HOW_TO_SUPPLY, given_templates, own_templates
from tokenseam.text.chat.template import ChatTemplate
from tokenseam.text.chat.training import ChatEncoders, TrainingEncoder
from tokenseam.text.chat.turn_texts import TurnEnds, TurnWriter
from tokenseam.text.chat.turns import TurnSamples, closes_reasoning, end_of_turn, render_samples, turn_ids
from tokenseam.text.control import control_markers, markers_left_to_code, special_ids, written_ids
from tokenseam.text.examples import TrainingExample, joined_examples
from tokenseam.text.formats.vocabulary import PartsEncoder
from tokenseam.text.markers import Markers, Part
from tokenseam.text.model_files import ModelFiles, check_vocabulary_fits, read_model_files
from tokenseam.text.pairs import cut_choices, fit_context
from tokenseam.text.stop_ids import END_OF_TURN, NONE_FOUND, declared_stop_sources
from tokenseam.text.table import TokenTable

Objects = Sequence[Mapping[str, Any]]
_Input = TypeVar("_Input")


class Codec:
    """One model's vocabulary, special tokens and chat format. Any number of threads may share it.

    Public: `load`, `encode`, `decode`, `encode_pair`, `encode_choices`, `encode_chat`, `encode_training_chat`,
    `stop_token_ids` and `bad_words_token_ids`. The constructor and the other members serve tokenseam's own layers,
    and may change.
    """

    def __init__(
        self,
        files: ModelFiles,
        chat_template: Location | None = None,
        eos_token: EosTokens = None,
        allow_control_text: bool = False,
    ) -> None:
        self.files = files
        self._vocabulary = vocabulary = files.vocabulary
        self.allow_control_text = allow_control_text
        self._mistral = vocabulary.mistral_tokenizer if chat_template is None else None
        self._why_no_template = f"{files.model.name} has no chat template: {HOW_TO_SUPPLY}"
        self.bos_token_id = _bos_id(files)
        self._template = template = None if self._mistral else self._find_template(chat_template)
        sources = template.sources if template else {}
        self.chat_template: str | None = sources.get("default") or next(iter(sources.values()), None)
        self.chat_template_origin = "mistral-common" if self._mistral else template.origin if template else None

        self.stop_sources = declared_stop_sources(files, eos_token)
        self._samples = samples = render_samples(template) if template else TurnSamples()
        self._unknown_markers = markers_left_to_code(files, samples.texts()) if chat_template is None else []
        special = special_ids(files)
        written = written_ids(files, [*sources.values(), *samples.texts()]) if template else frozenset()
        control = special | written | {*self.stop_sources, *files.role_ids}
        self._control = control_markers(files, control)
        self.end_of_answer: int | None = None
        """An end of turn that closes the reasoning too. It is no stop id, and ends a reply only in its answer."""
        if (last := end_of_turn(samples, self._control, self.bos_token_id)) is not None:
            if last in self.stop_sources or not closes_reasoning(samples, self._control, last):
                self.stop_sources.setdefault(last, []).append(END_OF_TURN)
            elif self.stop_sources.keys().isdisjoint(self._control.find(samples.reasoned[-1])):
                self.end_of_answer = last
        self.stop_token_ids = frozenset(self.stop_sources)
        self.table = TokenTable(vocabulary.token_bytes, special, control, vocabulary.dummy_space)
        self._guarded_ids = frozenset(self._control.ids.values())
        turns = turn_ids(samples, self._control) | {*self.stop_sources, *files.role_ids, *vocabulary.prefix_ids}
        self._turn_ids = turns
        self._escaper = MarkerEscaper(self._control, turns, sources.values())

    @classmethod
    def load(
        cls,
        model: Location | Checkpoint,
        chat_template: Location | None = None,
        *,
        revision: str | None = None,
        base: Location | None = None,
        tokenizer: Location | None = None,
        eos_token: EosTokens = None,
        allow_control_text: bool = False,
    ) -> "Codec":
        """Read a folder, a Hub id or a vocabulary file. No weights are read and none of the model's code runs."""
        checkpoint = model if isinstance(model, Checkpoint) else open_model(model, revision, base)
        files = read_model_files(checkpoint, tokenizer)
        check_vocabulary_fits(files)
        return cls(files, chat_template, eos_token, allow_control_text)

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        """A raw prompt's ids. A special token's spelling becomes that token, and a leading BOS is not doubled."""
        if add_special_tokens:
            return [*self._encode_without_suffix(text), *self._vocabulary.suffix_ids]
        return _run(self._vocabulary.encode, checked_text(text))

    def encode_literal(self, text: str) -> list[int]:
        """The ids of text in the middle of other text: no dummy space and no control id."""
        return _run(self._literal_encoder, [checked_text(text)])

    def decode(self, ids: Iterable[int], skip_special_tokens: bool = False) -> str:
        """The text of a sequence from its start. Bytes that are not UTF-8 become U+FFFD."""
        skipped = self.table.special_ids if skip_special_tokens else frozenset()
        data = b"".join(self.table.bytes_of(token) for token in _ids(ids) if token not in skipped)
        return (data.removeprefix(b" ") if self.table.dummy_space else data).decode(errors="replace")

    def encode_pair(self, context: str, continuation: str) -> tuple[list[int], list[int]]:
        """Encode the two as one text, and cut the ids where the continuation's first token begins."""
        context_ids, (continuation_ids,) = self.encode_choices(context, [continuation])
        return context_ids, continuation_ids

    def encode_choices(self, context: str, continuations: Sequence[str]) -> tuple[list[int], list[list[int]]]:
        """Like `encode_pair`, but all choices get the same context ids, so that their scores compare."""
        texts = _texts(continuations, "continuations")
        return cut_choices(self._encode_without_suffix, checked_text(context, "the context"), texts, self._start_id)

    def fit_choices(self, context_ids: Sequence[int], choices_ids: Sequence[Sequence[int]], window: int) -> list[int]:
        """The end of the context that fits the window with the longest choice."""
        return fit_context(context_ids, max(map(len, choices_ids), default=0), window, self.bos_token_id)

    def encode_chat(
        self,
        messages: Objects,
        tools: Objects | None = None,
        add_generation_prompt: bool = True,
        *,
        documents: Objects | None = None,
        continue_final_message: bool = False,
        template_kwargs: Mapping[str, Any] | None = None,
    ) -> list[int]:
        """A chat's ids. `now` among the template's kwargs fixes the date that the template sees."""
        chat = read_chat(messages, tools, add_generation_prompt, documents, continue_final_message, template_kwargs)
        if self._mistral:
            return self._encode_mistral(self._mistral, chat)
        chat, text = self._require_template().render_whole(chat)
        return self._encode_rendered(self._split_rendered(chat, text), text)

    def encode_training_chat(
        self, messages: Objects, tools: Objects | None = None, *, template_kwargs: Mapping[str, Any] | None = None
    ) -> list[TrainingExample]:
        """Examples in which each assistant's turn is labelled once, after the very ids that `encode_chat` serves it."""
        return self.encode_training_chat_over(0, messages, tools, template_kwargs)

    def encode_training_chat_over(
        self, length: float, messages: Objects, tools: Objects | None, template_kwargs: Mapping[str, Any] | None
    ) -> list[TrainingExample]:
        """The same error, or the same examples of over `length` tokens. For speed, others may be cut or left out."""
        chat = read_chat(messages, tools, False, template_kwargs=template_kwargs)
        if self._mistral:
            return joined_examples(mistral_turns(chat, partial(self._encode_mistral, self._mistral)))
        return joined_examples(self._training_encoder.encode(chat, length))

    def encode_training_text(self, text: str, prompt: str = "") -> TrainingExample:
        """An example that learns the text and a stop id after a raw prompt, or else all but its first id."""
        joint = self._encode_without_suffix(checked_text(prompt) + checked_text(text))
        start = self._encode_without_suffix(prompt) if prompt else joint[:1]
        rest = joint[len(start) :] if joint[: len(start)] == start else self.encode_literal(text)
        ending = [] if rest and rest[-1] in self.stop_token_ids else [self._end_of_text]
        return joined_examples([(start, rest + ending)])[0]

    def spelled_marker(self, text: str, is_assistants: bool = False) -> str | None:
        """The first marker in a message's text that `encode_chat` keeps as text, and other encoders do not."""
        found = (self._turn_markers if is_assistants else self._control).pattern.search(text)
        return found[0] if found else None

    def render_chat(
        self,
        messages: Objects,
        tools: Objects | None = None,
        add_generation_prompt: bool = True,
        **options: Any,
    ) -> str:
        """The chat as text, for display only: in it, content that spells a marker looks like a real one."""
        if self._mistral:
            return self.decode(self.encode_chat(messages, tools, add_generation_prompt, **options))
        return self._require_template().render_whole(read_chat(messages, tools, add_generation_prompt, **options))[1]

    def render_sample(
        self, messages: list[Message], tools: list[dict[str, Any]] | None, is_prompt: bool, variables: dict[str, Any]
    ) -> str:
        """A made-up chat as a reply's text would show it, which is with any space that encoding adds after a marker."""
        if self._mistral or self.files.role_ids:
            return self.decode(self.encode_chat(messages, tools, is_prompt, template_kwargs=variables))
        text = self._require_template().render_sample(messages, tools, is_prompt, variables)
        return self.decode(self.encode(text, False)) if self.table.dummy_space else text

    def bad_words_token_ids(self, words: Iterable[str]) -> list[list[int]]:
        """Each word's usual ids, bare and after a space, for engines that ban runs of ids."""
        stripped = [word.strip() for word in _texts(words, "bad words")]
        if not all(stripped):
            raise TokenseamError("a bad word is blank: remove it")
        runs = (tuple(self.encode_literal(space + word)) for word in stripped for space in ("", " "))
        return [list(run) for run in dict.fromkeys(runs)]

    def require_stop_ids(self) -> frozenset[int]:
        """`stop_token_ids`, or an error if the model names none."""
        if not self.stop_token_ids:
            raise TokenseamError(NONE_FOUND)
        return self.stop_token_ids

    def _find_template(self, given: Location | None) -> ChatTemplate | None:
        """A fault in the user's template is raised at once, and one in the model's only at the first chat."""
        named, declared = _named_tokens(self.files, self.bos_token_id), declared_reasoning(self.files.config.options)
        if given is not None:
            template = ChatTemplate(given_templates(self.files, given), named, declared)
            template.compiled("default")
            return template
        try:
            templates = own_templates(self.files)
        except TokenseamError as error:
            self._why_no_template = str(error)
            return None
        return ChatTemplate(templates, named, declared) if templates else None

    def _require_template(self) -> ChatTemplate:
        if self._template is None:
            raise TokenseamError(self._why_no_template)
        return self._template

    def _split_rendered(self, chat: Chat, text: str) -> list[Part]:
        self._refuse_unknown_markers(chat, text)
        if self.allow_control_text:
            return self._control.split(text)
        return self._escaper.split(chat, text, self._require_template().render)

    def _encode_rendered(self, parts: list[Part], text: str) -> list[int]:
        # Where no content spells a marker, the whole text is encoded at once. With role ids, each content goes alone.
        if not self.files.role_ids and parts == self._control.split(text):
            ids = _run(self._vocabulary.encode, text)
            # A normalizer can still turn content into a marker, such as one in full-width brackets, so count them.
            if self.allow_control_text or sum(map(self._guarded_ids.__contains__, ids)) <= len(control_ids(parts)):
                return ids
        return _run(self._chat_encoder, parts)

    def _refuse_unknown_markers(self, chat: Chat, text: str) -> None:
        # Those that the chat itself spells are text anyway.
        if written := [each for each in self._unknown_markers if text.count(each) > str(chat).count(each)]:
            raise TokenseamError(
                f"the chat template writes {', '.join(written[:5])}, whose ids only the tokenizer's own code may "
                "define, and tokenseam does not run it: list them under added_tokens_decoder in tokenizer_config.json "
                "or, if the model learned them as text, give the template with --chat-template"
            )

    def _encode_mistral(self, open_tokenizer: Callable[[], Any], chat: Chat) -> list[int]:
        if self.allow_control_text:
            raise TokenseamError(
                "mistral-common never lets text spell a control token: drop --allow-control-text, "
                "or give a --chat-template"
            )
        return encode_mistral_chat(open_tokenizer(), chat, self.encode_literal)

    def _encode_without_suffix(self, text: str) -> list[int]:
        ids, prefix = self.encode(text, False), list(self._vocabulary.prefix_ids)
        return ids if ids[: len(prefix)] == prefix else prefix + ids

    @cached_property
    def _start_id(self) -> int | None:
        """The id that stands in for an empty context."""
        options = (self.bos_token_id, self.files.id_of(self.files.named.get("eos_token")), *self.stop_sources)
        return next((token for token in options if token is not None), None)

    @cached_property
    def _end_of_text(self) -> int:
        eos_id, stop_ids = self.files.id_of(self.files.named.get("eos_token")), self.require_stop_ids()
        return eos_id if eos_id in stop_ids else next(iter(self.stop_sources))

    @cached_property
    def _turn_markers(self) -> Markers:
        return self._control.without(self._guarded_ids - self._turn_ids)

    @cached_property
    def _training_encoder(self) -> TrainingEncoder:
        template, marker = self._require_template(), TextMarker(self._control)
        # GLM's turns have no end of their own: the marker that opens the next turn is the stop id.
        between = (
            self._control.find("".join(each[2:3])) for each in (self._samples.followed_up, self._samples.tool_answered)
        )
        after_answer, after_call = ([token for token in ids if token in self.stop_token_ids] for ids in between)
        after_answer.append(self._end_of_text)
        ends = TurnEnds(self.stop_token_ids, self.end_of_answer, after_answer[0], (after_call or after_answer)[0])
        plain = None if self.files.role_ids else partial(_run, self._vocabulary.encode)
        encoders = ChatEncoders(self._encode_rendered, lambda parts: _run(self._literal_encoder, parts), plain)
        writer = TurnWriter(template, marker, self._split_rendered, ends)
        return TrainingEncoder(template, writer, self._control, marker, encoders)

    @cached_property
    def _literal_encoder(self) -> PartsEncoder:
        return self._vocabulary.parts_encoder(self._guarded_ids, False)

    @cached_property
    def _chat_encoder(self) -> PartsEncoder:
        return self._vocabulary.parts_encoder(self._guarded_ids, True)


def _bos_id(files: ModelFiles) -> int | None:
    """The BOS id. The tokenizer outranks the model's config, which may name padding as BOS, as Qwen's does."""
    if files.vocabulary.prefix_ids:
        return files.vocabulary.prefix_ids[0]
    if "bos_token" in files.named or "eos_token" in files.named:
        return files.id_of(files.named.get("bos_token"))
    declared = (config.get("bos_token_id") for config in (files.generation_config, files.model.config("config.json")))
    return next(filter(files.is_id, declared), None)


def _named_tokens(files: ModelFiles, bos_id: int | None) -> dict[str, str]:
    """The special tokens that a template sees, including a BOS or EOS that the files give only as an id."""
    configs = (files.model.config("config.json"), files.generation_config)
    eos_id = next(filter(files.is_id, (config.get("eos_token_id") for config in configs)), None)
    ids = {"bos_token": bos_id, "eos_token": eos_id}
    spellings = {name: files.spelling_of(token) for name, token in ids.items() if token is not None}
    return {name: each for name, each in spellings.items() if each in files.vocabulary.markers} | files.named


def _ids(values: Iterable[int]) -> list[int]:
    """Plain ids from a list, an array or a tensor."""
    with suppress(TypeError):
        ids = list(map(operator.index, values))
        if min(ids, default=0) >= 0 and not isinstance(values, bytes):
            return ids
    raise TokenseamError("only a list of ids can be decoded, each a whole number from 0")


def _texts(values: Iterable[str], what: str) -> list[str]:
    if isinstance(values, str) or not isinstance(values, Iterable):
        raise TokenseamError(f"{what} must be a list of strings")
    return [checked_text(value, f"each of the {what}") for value in values]


def _run(encode: Callable[[_Input], list[int]], text: _Input) -> list[int]:
    try:
        return encode(text)
    except TokenseamError:
        raise
    except Exception as error:  # `tokenizers` raises plain Exception.
        raise TokenseamError(f"the vocabulary cannot encode this text ({first_line(error)}): change it") from error
