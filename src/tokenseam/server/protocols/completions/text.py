"""/v1/completions."""

from codecs import utf_8_decode
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from tokenseam.job import Job
from tokenseam.params import SamplingParams
from tokenseam.results import Output, Result, TokenLogprob
from tokenseam.server.limits import check_batch_options, check_echo_size
from tokenseam.server.protocols.completions.choices import ChoicesResponse
from tokenseam.server.protocols.completions.logprobs import completion_logprobs, prompt_logprobs
from tokenseam.server.protocols.completions.schema import CompletionRequest
from tokenseam.server.sampling import truncated
from tokenseam.server.schema import Object
from tokenseam.server.service import Service
from tokenseam.text.codec import Codec
from tokenseam.text.watch.rules import compile_rules
from tokenseam.text.watch.watcher import TextWatcher

_PER_PROMPT_OPTIONS = {"allowed_token_ids", "logit_bias", "response_format", "structured_outputs"}


class _Echo(NamedTuple):
    text: str
    offsets: list[int]
    """Where each token of the prompt that the model runs starts."""
    healed_offsets: list[int]
    """The offset of each byte that token healing took off the prompt."""


class CompletionResponse(ChoicesResponse):
    id_prefix = "cmpl"
    whole_object = chunk_object = "text_completion"

    def __init__(self, service: Service, request: CompletionRequest) -> None:
        prompt: Any = request.prompt
        is_batch = isinstance(prompt, list) and prompt and not isinstance(prompt[0], int)
        self._prompts: list[str | list[int]] = prompt if is_batch else [prompt]
        super().__init__(service, request, len(self._prompts))
        self._request, self._pipeline = request, service.pipeline
        self._echoes: list[_Echo] = []
        self._prompt_entries: dict[int, list[TokenLogprob | None]] = {}
        self._opened: set[int] = set()
        self._bytes_written: Counter[int] = Counter()

    def prepare(self) -> list[Job]:
        request, codec = self._request, self._pipeline.codec
        check_batch_options(len(self._prompts), len(request.model_dump_json(include=_PER_PROMPT_OPTIONS)))
        tops = (request.prompt_logprobs, request.logprobs if request.echo else None)
        prompt_top = max((top for top in tops if top is not None), default=None)
        params = self.params(logprobs=request.logprobs, prompt_logprobs=prompt_top)
        jobs, encoded = [], []
        for index, prompt in enumerate(self._prompts):
            ids = self._pipeline.encode(prompt, request.add_special_tokens) if isinstance(prompt, str) else prompt
            ids = truncated(ids, request, params, self._pipeline.window)
            jobs.append(self._pipeline.prepare(ids, params, index, ends_at_window=True))
            encoded.append(ids)
        if request.echo or request.return_token_ids or prompt_top is not None:
            check_echo_size(sum(len(job.request.prompt) for job in jobs), request.n, prompt_top)
        if request.echo:
            self._echoes = [_echo(codec, *each) for each in zip(self._prompts, encoded, jobs, strict=True)]
        return jobs

    def fields(self, results: Sequence[Result]) -> Object:
        # Each choice is made as it is written, since all of them at once could be millions of objects.
        return {"choices": ({"prompt_logprobs": None} | each for result in results for each in self._choices(result))}

    def chunks(self, result: Result) -> Iterable[Object]:
        return ({"choices": [choice]} for choice in self._choices(result))

    def _choices(self, result: Result) -> Iterator[Object]:
        if result.prompt_logprobs:
            # Only a prompt's first result has these, and some of its outputs may start in a later one.
            self._prompt_entries[result.prompt_index] = result.prompt_logprobs
        for output in result.outputs:
            yield self._choice(result, output)

    def _choice(self, result: Result, output: Output) -> Object:
        request = self._request
        index = result.prompt_index * request.n + output.index
        is_first = index not in self._opened
        self._opened.add(index)
        prompt_entries = self._prompt_entries.get(result.prompt_index, [])

        text, ids, offsets = output.text, output.token_ids, output.text_offsets
        entries: Sequence[TokenLogprob | None] = output.logprobs or []
        if request.echo:
            echo = self._echoes[result.prompt_index]
            offsets = list(self._offsets_after_echo(echo, index, output))
            if is_first:
                text, ids, offsets = echo.text + text, result.prompt_token_ids + ids, echo.offsets + offsets
                entries = [*prompt_entries, *entries]
        logprobs = None
        if request.logprobs is not None:
            table, as_ids = self._pipeline.codec.table, request.return_tokens_as_token_ids
            top = max(request.logprobs, len(request.logprob_token_ids or ()))
            logprobs = completion_logprobs(table, ids, entries, offsets, top, as_ids)

        choice = {"index": index, "text": text, "logprobs": logprobs} | self.ending(output)
        if is_first and request.return_token_ids:
            choice["prompt_token_ids"] = result.prompt_token_ids
        if is_first and request.prompt_logprobs is not None:
            choice["prompt_logprobs"] = prompt_logprobs(prompt_entries, request.prompt_logprobs)
        return choice

    def _offsets_after_echo(self, echo: _Echo, index: int, output: Output) -> Iterator[int]:
        """Where the output's tokens start. With token healing, the first of them start inside the prompt's text."""
        for token, offset in zip(output.token_ids, output.text_offsets, strict=True):
            written = self._bytes_written[index]
            yield echo.healed_offsets[written] if written < len(echo.healed_offsets) else len(echo.text) + offset
            self._bytes_written[index] += len(self._pipeline.codec.table.bytes_of(token))


def _echo(codec: Codec, prompt: str | list[int], ids: list[int], job: Job) -> _Echo:
    """The prompt's text and token offsets for `echo`, decoded as an output is. A BOS that was added has no text."""
    added = int(
        isinstance(prompt, str) and ids[0] == codec.bos_token_id and not prompt.startswith(codec.decode(ids[:1]))
    )
    # If the prompt ends inside a character and an output follows, that character belongs to the output.
    limit = len(ids) - added + bool(job.request.max_tokens)
    watcher = TextWatcher(compile_rules(codec, SamplingParams(skip_special_tokens=False), ()), (), limit)
    for token in ids[added:]:
        watcher.push(token)
    text, _, offsets = watcher.take()
    offsets = [0] * added + offsets + [len(text)] * (len(ids) - added - len(offsets))
    kept = len(job.request.prompt)
    # A character may have begun up to three tokens earlier.
    before, healed = (b"".join(map(codec.table.bytes_of, part)) for part in (ids[:kept][-3:], ids[kept:]))
    *starts, end = (len(utf_8_decode(before + healed[:count], "replace", False)[0]) for count in range(len(healed) + 1))
    return _Echo(text, offsets[:kept], [max(len(text) - end + start, 0) for start in starts])
