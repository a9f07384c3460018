"""Builds one prompt's results from the watchers' text and the engine's log-probabilities."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace

from tokenseam.engine.completion import Completion
from tokenseam.engine.generation import PromptRequest
from tokenseam.results import Output, Result, TokenLogprob
from tokenseam.runtimes.interface import Logprob
from tokenseam.text.table import TokenTable
from tokenseam.text.watch.watcher import TextWatcher


class Job:
    def __init__(self, request: PromptRequest[TextWatcher], table: TokenTable, prompt_index: int) -> None:
        self.request = request
        self.done = False
        """Whether `take` has returned the end of every output."""
        self._table = table
        self._prompt_index = prompt_index
        self._taken: defaultdict[int, int] = defaultdict(int)
        self._ended: set[int] = set()

    def take(self) -> Result | None:
        """The text and tokens that have become final since the last call, if any."""
        request, prompt = self.request, self.request.prompt_seq
        if request.error:
            raise request.error
        if self.done or len(prompt.target_logprobs) < len(prompt.targets):
            return None
        is_first = not self._taken
        outputs = [output for completion in request.completions if (output := self._new_output(completion))]
        self.done = request.done
        if not outputs:
            return None
        prompt_logprobs = None
        if is_first and prompt.wants_prompt_logprobs:
            prompt_logprobs = [None, *map(self._with_bytes, request.prompt[1:], prompt.target_logprobs)]
        return Result(request.prompt, outputs, prompt_logprobs, prompt.num_cached_tokens or 0, self._prompt_index)

    def _new_output(self, completion: Completion[TextWatcher]) -> Output | None:
        index, watcher = completion.index, completion.watcher
        if index in self._ended:
            return None
        text, ids, offsets = watcher.take()
        if watcher.finish_reason:
            self._ended.add(index)
        elif not text and not ids:
            return None
        start = self._taken[index]
        self._taken[index] += len(ids)
        logprobs = None
        if self.request.top is not None:
            logprobs = list(map(self._with_bytes, ids, completion.logprobs[start : start + len(ids)]))
        reason, cause = watcher.finish_reason, watcher.stop_reason
        return Output(index, text, ids, reason, cause, offsets, logprobs, completion.beam_score)

    def _with_bytes(self, token: int, logprob: Logprob) -> TokenLogprob:
        top = tuple(TokenLogprob(other, value, self._table.bytes_of(other)) for other, value in logprob.top)
        return TokenLogprob(token, logprob.value, self._table.bytes_of(token), top)


def join_results(pieces: Iterable[Result]) -> list[Result]:
    """Join the pieces of a stream into one whole result for each prompt, in the prompts' order."""
    firsts: dict[int, Result] = {}
    outputs: defaultdict[int, defaultdict[int, list[Output]]] = defaultdict(lambda: defaultdict(list))
    for piece in pieces:
        firsts.setdefault(piece.prompt_index, piece)
        for output in piece.outputs:
            outputs[piece.prompt_index][output.index].append(output)
    return [
        replace(firsts[prompt], outputs=[_join_outputs(parts[index]) for index in sorted(parts)])
        for prompt, parts in sorted(outputs.items())
    ]


def _join_outputs(parts: list[Output]) -> Output:
    return replace(
        parts[-1],
        text="".join(part.text for part in parts),
        token_ids=[token for part in parts for token in part.token_ids],
        text_offsets=[offset for part in parts for offset in part.text_offsets],
        logprobs=None if parts[0].logprobs is None else [each for part in parts for each in part.logprobs or ()],
        content=None if parts[0].content is None else "".join(part.content or "" for part in parts),
        reasoning=None if parts[0].reasoning is None else "".join(part.reasoning or "" for part in parts),
    )
