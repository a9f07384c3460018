"""A codec joined to an engine: loads both, and checks each request before it reaches the engine."""

import logging
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import zip_longest
from numbers import Integral
from typing import TYPE_CHECKING, Any

from tokenseam.checkpoint.files import Checkpoint
from tokenseam.checkpoint.ir import MODEL_XML
from tokenseam.checkpoint.lora import ADAPTER_CONFIG, open_model
from tokenseam.checkpoint.settings import size as read_size
from tokenseam.checkpoint.settings import text_settings
from tokenseam.checkpoint.weights import has_weights
from tokenseam.defaults import read_defaults, resolve, resolve_sampling
from tokenseam.engine.beams import BeamOptions, BeamSearch
from tokenseam.engine.completion import Completion
from tokenseam.engine.generation import Generation, OutputOptions, PromptRequest
from tokenseam.engine.interface import Engine
from tokenseam.engine.local import LocalEngine, Speculator
from tokenseam.engine.sampling import Sampling
from tokenseam.engine.speculation import DraftModel, PromptLookup
from tokenseam.engine.state_policy import message_ends
from tokenseam.errors import TokenseamError
from tokenseam.job import Job
from tokenseam.model_options import LOCAL_ONLY, REMOTE_ONLY, ModelOptions, is_url
from tokenseam.params import SamplingParams, check_number
from tokenseam.reply_fields import ReplyFields
from tokenseam.runtimes.backends import BACKENDS
from tokenseam.runtimes.loading import load_runtime
from tokenseam.text.codec import Codec
from tokenseam.text.replies.plan import plan_reply
from tokenseam.text.reply import CONTINUATION, Reply
from tokenseam.text.table import TokenTable
from tokenseam.text.watch.detokenizer import hidden_ids
from tokenseam.text.watch.healing import Healing, plan_healing
from tokenseam.text.watch.rules import OutputRules, compile_rules
from tokenseam.text.watch.watcher import TextWatcher

# This imports an HTTP client, which a local model does not wait for.
if TYPE_CHECKING:
    from tokenseam.remote.connecting import ExpectedModel

# Encoding takes hundreds of bytes a character, so text that is far too long is refused before it is encoded.
MAX_CHARACTERS_PER_TOKEN = 32
ALWAYS_ENCODED_CHARACTERS = 500_000

log = logging.getLogger(__name__)


class PromptTooLongError(TokenseamError):
    """Its own class, since agents shorten their chat on this error and on no other."""

    def __init__(self, message: str, excess: str = "", window: int = 0) -> None:
        super().__init__(message)
        self.excess, self.window = excess, window


@dataclass(frozen=True)
class Pipeline:
    name: str
    codec: Codec
    engine: Engine
    window: int
    backend: str
    dtype: str
    defaults: dict[str, Any] = field(default_factory=dict)
    _warnings: set[str] = field(default_factory=set, init=False)

    @property
    def vocab_size(self) -> int:
        return self.engine.vocab_size

    def encode(self, prompt: str, add_special_tokens: bool = True) -> list[int]:
        self._check_text_size(len(prompt))
        return self.codec.encode(prompt, add_special_tokens)

    def encode_chat(self, chat: Mapping[str, Any]) -> list[int]:
        """`chat` holds the arguments of `Codec.encode_chat`."""
        self._check_text_size(len(str(chat)))  # A template may write any of it, not only the messages' content.
        return self.codec.encode_chat(**chat)

    def _check_text_size(self, characters: int) -> None:
        most = max(ALWAYS_ENCODED_CHARACTERS, MAX_CHARACTERS_PER_TOKEN * self.window)
        if characters > most:
            excess = f"{characters:,} characters, and may have {most:,}"
            message = f"the prompt has {excess} with a window of {self.window} tokens: shorten it"
            raise PromptTooLongError(message, f"it has {excess}", self.window)

    def prepare_chat(
        self,
        chat: Mapping[str, Any],
        params: SamplingParams,
        prompt_index: int = 0,
        *,
        prompt_ids: Sequence[int] | None = None,
        tool_choice: str | Mapping[str, Any] | None = None,
        parallel_tool_calls: bool = True,
        reasoning_budget: int | None = None,
        ends_at_window: bool = False,
    ) -> tuple[Job, ReplyFields]:
        """A chat's job, and the reader of its results. A caller that has encoded the chat gives its `prompt_ids`.

        With no `tool_choice`, the tools affect an output's ids and text only through the prompt.
        """
        ids, tools = self.encode_chat(chat) if prompt_ids is None else prompt_ids, chat["tools"]
        continues, switches = chat["continue_final_message"], chat.get("template_kwargs")
        planned = partial(plan_reply, self.codec, ids, continues=continues, template_kwargs=switches)
        only_reads_calls = bool(tools) and tool_choice is None
        writing = reading = planned(
            None if only_reads_calls else tools, tool_choice, parallel_tool_calls, shape=params.structured_outputs
        )
        if only_reads_calls:
            try:
                reading = planned(tools, "auto")
            except TokenseamError as error:
                # What follows the cause is advice for the server's clients.
                self.warn_once(f"any tool calls stay in the content, since {str(error).partition(': ')[0]}")
        table = self.codec.table
        hidden, unneeded = (hidden_ids(table, each.reply, params.skip_special_tokens) for each in (writing, reading))
        left_out = {token: table.text_of(token) for token in hidden - unneeded - self.codec.stop_token_ids}
        fields = ReplyFields(reading, left_out, reads_calls=not only_reads_calls or reading is not writing)
        if writing.structured_outputs is not params.structured_outputs:
            params = replace(params, structured_outputs=writing.structured_outputs)
        reply = replace(writing.reply, ends_at_answer=reading.reply.ends_at_answer, reasoning_budget=reasoning_budget)
        return self.prepare(ids, params, prompt_index, reply, ends_at_window=ends_at_window), fields

    def warn_once(self, message: str) -> None:
        if message not in self._warnings:
            self._warnings.add(message)
            log.warning("%s", message)

    def prepare(
        self,
        prompt_ids: Sequence[int],
        params: SamplingParams,
        prompt_index: int = 0,
        reply: Reply = CONTINUATION,
        *,
        ends_at_window: bool = False,
    ) -> Job:
        """Check a request and build its job, on any thread. The job runs once its request is added to the engine.

        With `ends_at_window`, a `max_tokens` beyond the room left is an upper bound and no error.
        """
        max_tokens = self._max_tokens(len(prompt_ids), params, ends_at_window)
        prompt = self.checked_ids("the prompt", prompt_ids)
        for name in ("logit_bias", "allowed_token_ids", "stop_token_ids", "logprob_token_ids"):
            self.checked_ids(name, getattr(params, name) or ())
        eos_ids = self.codec.require_stop_ids() if max_tokens and not params.ignore_eos else self.codec.stop_token_ids
        end_of_answer = self.codec.end_of_answer if reply is not CONTINUATION and reply.ends_at_answer else None
        rules = compile_rules(self.codec, params, eos_ids, end_of_answer, reply.calls)
        sampling = resolve_sampling(params, self.defaults, self.vocab_size)
        self.engine.check_options(params, sampling)
        healing = self._healing(prompt, rules, sampling) if params.token_healing and max_tokens else None
        if healing:
            max_tokens = self._max_tokens(len(prompt) - healing.removed + healing.most_tokens, params, ends_at_window)
        watcher = TextWatcher(rules, prompt, max_tokens, reply, healing)
        if healing:
            prompt, max_tokens = prompt[: -healing.removed], max_tokens + healing.most_tokens
        limits = OutputOptions(max_tokens, params.logprobs, params.prompt_logprobs)
        request: PromptRequest[TextWatcher]
        if params.num_beams > 1 and max_tokens:
            length_penalty = resolve(params, self.defaults, "length_penalty")
            beams = BeamOptions(
                params.num_beams, params.n, params.num_beam_groups, params.diversity_penalty, length_penalty
            )
            request = BeamSearch(prompt, sampling, watcher, beams, limits)
        else:
            completions = [Completion(index, watcher.copy()) for index in range(params.n)]
            request = Generation(prompt, sampling, completions, limits)
            request.logprob_ids = sorted({*(params.logprob_token_ids or ())})
            request.can_rewind = rules.bans is not None
            request.stop_ids = [token for token in rules.stop_ids if token < self.vocab_size]
        request.cache_salt = params.cache_salt
        if self.engine.needs_snapshots:
            markers = self.codec.table.control_ids | self.codec.stop_token_ids
            request.prompt_seq.snapshot_at.update(message_ends(prompt, markers, is_chat=reply.fresh))
        return Job(request, self.codec.table, prompt_index)

    def _healing(self, prompt: list[int], rules: OutputRules, sampling: Sampling) -> Healing | None:
        conflict = "cannot work with token_healing, since it could forbid the prompt's own tokens"
        if sampling.allowed is not None:
            raise TokenseamError(f"allowed_token_ids {conflict}: drop one of them")
        if sampling.no_repeat_ngram_size:
            raise TokenseamError(f"no_repeat_ngram_size {conflict}: set it to 0, or drop token_healing")
        return plan_healing(self.codec.table, self.codec.encode_literal, prompt, rules.answer_stop_ids)

    def checked_ids(self, what: str, ids: Iterable[int]) -> list[int]:
        size = self.vocab_size
        checked = list(ids)
        for index, token in enumerate(checked):
            if type(token) is not int:
                check_number(f"each id in {what}", token, Integral, 0)
                checked[index] = int(token)
            if not 0 <= token < size:
                raise TokenseamError(f"{what} holds id {token}, outside the vocabulary: use ids from 0 to {size - 1}")
        return checked

    def _max_tokens(self, prompt_length: int, params: SamplingParams, ends_at_window: bool) -> int:
        if not prompt_length:
            raise TokenseamError("the prompt has no tokens: give some text, or at least one id")
        room, asked = self.window - prompt_length, params.max_tokens
        needed = max(params.min_tokens, 1) if asked is None or (asked and ends_at_window) else asked
        if needed > room:
            raise PromptTooLongError(
                f"the prompt has {prompt_length} tokens and the output needs {needed}, but the window is "
                f"{self.window} tokens: shorten the prompt{' or ask for fewer tokens' if room > 0 else ''}",
                f"{prompt_length} tokens > {max(self.window - needed, 0)} maximum",
                self.window,
            )
        return room if asked is None else min(asked, room)


def load_pipeline(*arguments: Any, **keywords: Any) -> Pipeline:
    """Load a model's codec and engine. The arguments are those of `ModelOptions`."""
    options = ModelOptions(*arguments, **keywords)
    _check_options(options)
    checkpoint = open_model(options.model, options.revision, options.base)
    codec = load_codec(checkpoint, options)
    if MODEL_XML in checkpoint.files and not has_weights(checkpoint) and options.tokenizer is None:
        log.info("An export's tokenizer may split text otherwise than its source's, which --tokenizer can name.")
    load = _remote_pipeline if is_url(options.backend) else _local_pipeline
    return load(checkpoint, codec, read_defaults(checkpoint), options)


def load_codec(checkpoint: Checkpoint, options: ModelOptions) -> Codec:
    return Codec.load(
        checkpoint,
        options.chat_template,
        tokenizer=options.tokenizer,
        eos_token=options.eos_token,
        allow_control_text=options.allow_control_text,
    )


def _check_options(options: ModelOptions) -> None:
    check_number("max_num_seqs", options.max_num_seqs, Integral, 1)
    if options.draft_model is not None and options.prompt_lookup:
        raise TokenseamError("draft_model cannot work with prompt_lookup: drop one of them")
    if is_url(options.backend):
        others, backend = LOCAL_ONLY, "a remote backend, where it is the server's to set"
    else:
        others, backend = REMOTE_ONLY, "a backend that is not a URL"
    for name, default in others.items():
        # A server does not speculate for us, so turning prompt_lookup off asks nothing of it.
        if getattr(options, name) != default and (name != "prompt_lookup" or options.prompt_lookup):
            raise TokenseamError(f"{name} cannot work with {backend}: leave it out")


def _remote_pipeline(checkpoint: Checkpoint, codec: Codec, defaults: dict[str, Any], options: ModelOptions) -> Pipeline:
    from tokenseam.remote.connecting import connect

    remote, window = connect(
        options.backend,
        _expected(checkpoint, codec),
        served_name=options.backend_model,
        timeout=options.backend_timeout,
        max_model_len=options.max_model_len,
        max_calls=options.max_num_seqs,
    )
    urls = ",".join(server.url for server in remote.servers)
    return Pipeline(checkpoint.name, codec, remote, window, urls, "unknown", defaults)


def _local_pipeline(checkpoint: Checkpoint, codec: Codec, defaults: dict[str, Any], options: ModelOptions) -> Pipeline:
    draft_checkpoint = None if options.draft_model is None else open_model(options.draft_model)
    if draft_checkpoint:
        _check_same_tokens(codec.table, Codec.load(draft_checkpoint).table, draft_checkpoint.name)
    load = partial(
        load_runtime,
        backend=options.backend,
        dtype=options.dtype,
        threads=options.threads,
        cache_size=options.cache_size,
        trust_remote_code=options.trust_remote_code,
    )
    target = load(checkpoint, max_model_len=options.max_model_len)
    # Prompt lookup is on by default only where checking several tokens in one step cannot change an output.
    unasked = options.prompt_lookup is None and not draft_checkpoint and BACKENDS[target.backend].batch_invariant
    token_cost = BACKENDS[target.backend].token_cost(target.dtype)
    speculator: Speculator | None = PromptLookup(token_cost, unasked) if options.prompt_lookup or unasked else None
    if draft_checkpoint:
        draft = load(draft_checkpoint)
        speculator = DraftModel(draft.runtime, draft.window, target.runtime, token_cost)
    engine = LocalEngine(target.runtime, speculator, max_sequences=options.max_num_seqs)
    return Pipeline(checkpoint.name, codec, engine, target.window, target.backend, target.dtype, defaults)


def _expected(checkpoint: Checkpoint, codec: Codec) -> "ExpectedModel":
    """What a server must report to pass as this model.

    It lists only the tokens that every server spells alike: whole characters, and of added tokens only ASCII.
    """
    from tokenseam.remote.connecting import ExpectedModel

    config, table = text_settings(checkpoint.config("config.json")), codec.table
    vocab_size = read_size(config, "vocab_size", len(table.token_bytes))
    added = {*codec.files.vocabulary.markers.values(), *table.control_ids}
    plain: dict[int, str] = {}
    special: dict[int, str] = {}
    for token, data in enumerate(table.token_bytes[:vocab_size]):
        text = data.decode(errors="replace")
        if text and "\ufffd" not in text and (token not in added or text.isascii()):
            (special if token in table.control_ids else plain)[token] = text
    return ExpectedModel(checkpoint.name, vocab_size, plain, special, ADAPTER_CONFIG in checkpoint.files)


def _check_same_tokens(target: TokenTable, draft: TokenTable, draft_name: str) -> None:
    for token, (ours, theirs) in enumerate(zip_longest(target.token_bytes, draft.token_bytes, fillvalue=b"")):
        if ours != theirs:
            raise TokenseamError(
                f"{draft_name} cannot draft for this model: id {token} is {theirs!r} there and {ours!r} here. "
                "Pick a draft with the same vocabulary"
            )
