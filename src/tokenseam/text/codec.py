"""`Codec`: everything that turns one model's text into ids and back."""

import json
import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from jinja2.sandbox import ImmutableSandboxedEnvironment
from tokenizers import Tokenizer

from tokenseam.checkpoint.files import Checkpoint, find_checkpoint, read_text
from tokenseam.errors import TokenseamError, first_line
from tokenseam.text.table import TokenTable


class Codec:
    def __init__(self, checkpoint: Checkpoint, source: Checkpoint, template: str | None) -> None:
        text = read_text(source.path("tokenizer.json"))
        spec, config = json.loads(text), source.config("tokenizer_config.json")
        self._tokenizer = Tokenizer.from_str(text)
        byte_level = "ByteLevel" in json.dumps(spec["decoder"])
        kept = [*range(33, 127), *range(161, 173), *range(174, 256)]
        moved = [byte for byte in range(256) if byte not in kept]
        alphabet = {chr(b): b for b in kept} | {chr(256 + n): b for n, b in enumerate(moved)}
        ids = self._tokenizer.get_vocab()
        added = {token["id"]: token for token in spec["added_tokens"]}
        pieces = [b""] * (max(ids.values()) + 1)
        for piece, token in ids.items():
            if token in added:
                pieces[token] = piece.encode()
            elif byte_level:
                pieces[token] = bytes(alphabet[char] for char in piece)
            elif len(piece) == 6 and piece.startswith("<0x"):
                pieces[token] = bytes.fromhex(piece[3:5])
            else:
                pieces[token] = piece.replace("▁", " ").encode()
        self._names = {
            key: value["content"] if isinstance(value, dict) else value
            for key, value in config.items()
            if key in ("bos_token", "eos_token") and value
        }
        self.bos_token_id: int | None = ids.get(self._names.get("bos_token", ""))
        self.stop_sources: dict[int, list[str]] = {}
        for file in ("generation_config.json", "config.json"):
            value = checkpoint.config(file).get("eos_token_id")
            for token in value if isinstance(value, list) else [] if value is None else [value]:
                self.stop_sources.setdefault(token, []).append(file)
        if "eos_token" in self._names:
            self.stop_sources.setdefault(ids[self._names["eos_token"]], []).append("tokenizer_config.json")
        self.stop_token_ids = frozenset(self.stop_sources)
        special = frozenset(token for token in added if added[token]["special"])
        dummy = pieces[self.encode("a", False)[0]].startswith(b" ")
        self.table = TokenTable(pieces, special, special | self.stop_token_ids, dummy)
        self.chat_template: str | None = template or config.get("chat_template")
        self.chat_template_origin: str | None = "tokenizer_config.json" if self.chat_template else None

    @classmethod
    def load(
        cls,
        model: str | os.PathLike[str] | Checkpoint,
        chat_template: str | os.PathLike[str] | None = None,
        *,
        revision: str | None = None,
        tokenizer: str | os.PathLike[str] | None = None,
        eos_token: str | int | Sequence[str | int] | None = None,
        allow_control_text: bool = False,
    ) -> "Codec":
        from pathlib import Path

        checkpoint = model if isinstance(model, Checkpoint) else find_checkpoint(model, revision)
        source = checkpoint if tokenizer is None else find_checkpoint(tokenizer)
        return cls(checkpoint, source, read_text(Path(chat_template)) if chat_template else None)

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        return list(self._tokenizer.encode(text, add_special_tokens=add_special_tokens).ids)

    def encode_literal(self, text: str) -> list[int]:
        return self.encode("\0" + text, False)[len(self.encode("\0", False)) :]

    def decode(self, ids: Iterable[int], skip_special_tokens: bool = False) -> str:
        skipped = self.table.special_ids if skip_special_tokens else frozenset()
        data = b"".join(self.table.bytes_of(token) for token in ids if token not in skipped)
        return (data.removeprefix(b" ") if self.table.dummy_space else data).decode(errors="replace")

    def encode_pair(self, context: str, continuation: str) -> tuple[list[int], list[int]]:
        context_ids, (continuation_ids,) = self.encode_choices(context, [continuation])
        return context_ids, continuation_ids

    def encode_choices(self, context: str, continuations: Sequence[str]) -> tuple[list[int], list[list[int]]]:
        joints = [self.encode(context + continuation) for continuation in continuations]
        alone = self.encode(context.rstrip())
        cut = 0
        while cut < len(alone) and all(joint[cut : cut + 1] == [alone[cut]] for joint in joints):
            cut += 1
        start = self.bos_token_id if self.bos_token_id is not None else min(self.stop_token_ids)
        return alone[:cut] or [start], [joint[cut:] for joint in joints]

    def fit_choices(self, context_ids: Sequence[int], choices_ids: Sequence[Sequence[int]], window: int) -> list[int]:
        room = window + 1 - max(map(len, choices_ids))
        if room < 1:
            raise TokenseamError(f"a continuation is longer than the window of {window} tokens: shorten it")
        if len(context_ids) <= room:
            return list(context_ids)
        keep = int(context_ids[0] == self.bos_token_id)
        return [*context_ids[:keep], *context_ids[len(context_ids) - room + keep :]]

    def encode_chat(
        self,
        messages: Sequence[Mapping[str, Any]],
        tools: Sequence[Mapping[str, Any]] | None = None,
        add_generation_prompt: bool = True,
        *,
        documents: Sequence[Mapping[str, Any]] | None = None,
        continue_final_message: bool = False,
        template_kwargs: Mapping[str, Any] | None = None,
    ) -> list[int]:
        if self.chat_template is None:
            raise TokenseamError("this model has no chat template: give one with --chat-template")
        try:
            environment = ImmutableSandboxedEnvironment(trim_blocks=True, lstrip_blocks=True)
            text = environment.from_string(self.chat_template).render(
                messages=messages,
                tools=tools,
                documents=documents,
                add_generation_prompt=add_generation_prompt and not continue_final_message,
                **{**self._names, **(template_kwargs or {})},
            )
        except Exception as error:
            raise TokenseamError(f"the chat template failed: {first_line(error)}") from error
        if continue_final_message:
            text = text[: text.rindex(messages[-1]["content"]) + len(messages[-1]["content"])]
        return self.encode(text, False)

    def bad_words_token_ids(self, words: Iterable[str]) -> list[list[int]]:
        return [self.encode_literal(space + word.strip()) for word in words for space in ("", " ")]

    def require_stop_ids(self) -> frozenset[int]:
        if not self.stop_token_ids:
            raise TokenseamError("no config names an end-of-sequence token: give one with --eos-token or eos_token=")
        return self.stop_token_ids
