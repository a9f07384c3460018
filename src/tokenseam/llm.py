"""LLM: generation, chat and scoring for callers in Python."""

from array import array
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from itertools import count, islice
from numbers import Integral
from typing import Any, NamedTuple

from tokenseam.driver import Driver
from tokenseam.engine.interface import Stats
from tokenseam.engine.requests import Request
from tokenseam.engine.scoring import Scoring
from tokenseam.errors import TokenseamError
from tokenseam.job import Job, join_results
from tokenseam.model_options import ModelOptions, with_arguments_of
from tokenseam.params import SamplingParams
from tokenseam.pipeline import Pipeline, load_pipeline
from tokenseam.reply_fields import ReplyFields
from tokenseam.results import Result, Score
from tokenseam.text.codec import Codec

Text = str | Sequence[int]
"""Text, or its ids."""
Params = SamplingParams | Sequence[SamplingParams] | None
Conversation = Sequence[Mapping[str, Any]]
Stream = Generator[Result, None, None]
Progress = Callable[[int], object] | None

# A scoring call is cut into slices of about SLICE_TOKENS, and the engine holds only a few at a time, so that a long
# call needs no more memory than a short one. What two slices share comes from the prefix cache.
SLICE_TOKENS = 16_384
SLICES_AT_ONCE = 8


class _Question(NamedTuple):
    context: "array[int]"
    choices: list[list[int]]
    dropped: int
    """How many of the context's ids did not fit the window."""


class _Slice(Scoring):
    def __init__(self, questions: list[tuple[int, _Question]]) -> None:
        contexts = [(each.context.tolist(), each.choices) for _, each in questions]
        super().__init__([(context, choice) for context, choices in contexts for choice in choices])
        self._questions = questions
        self._reported = 0

    def take(self) -> tuple[int, list[tuple[int, list[Score]]]]:
        """The number of choices finished since the last call and, once all are, each question's index and scores."""
        newly, self._reported = self.finished - self._reported, self.finished
        items = iter(self.items)
        return newly, [
            (number, [Score(item.logprob, item.is_greedy, each.dropped) for item in islice(items, len(each.choices))])
            for number, each in (self._questions if self.done else ())
        ]


class LLM:
    """A loaded model. Calls from several threads, and streams that are open together, share its batches."""

    @with_arguments_of(ModelOptions)
    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        self._attach(load_pipeline(*arguments, **keywords))

    def _attach(self, pipeline: Pipeline) -> None:
        self._pipeline = pipeline
        self._driver = Driver(pipeline.engine)
        self.codec: Codec = pipeline.codec
        self.max_model_len = pipeline.window
        self.backend = pipeline.backend
        self.dtype = pipeline.dtype

    @property
    def stats(self) -> Stats:
        """Counts of steps and tokens since the model was loaded."""
        return replace(self._pipeline.engine.stats)

    def reset_prefix_cache(self) -> None:
        self._driver.reset_prefix_cache()

    def generate(self, prompts: Text | Sequence[Text], params: Params = None) -> list[Result]:
        """A result for each prompt. In text, a special token's spelling becomes that token. Ids are run as given."""
        return _collect(self._generate(prompts, params, streams=False))

    def generate_stream(self, prompts: Text | Sequence[Text], params: Params = None) -> Stream:
        """Results that each hold what is new for one prompt. Closing the stream cancels the rest."""
        return self._generate(prompts, params, streams=True)

    def _generate(self, prompts: Text | Sequence[Text], params: Params, streams: bool) -> Stream:
        is_one = not _is_list(prompts) or (len(prompts) and isinstance(prompts[0], Integral))
        listed: Any = [prompts] if is_one else prompts
        if not all(isinstance(prompt, str) or _is_list(prompt) for prompt in listed):
            raise TokenseamError("a prompt must be text or a list of ids")
        ids = [self._pipeline.encode(prompt) if isinstance(prompt, str) else prompt for prompt in listed]
        jobs = list(map(self._pipeline.prepare, ids, _params_for_each(params, len(ids)), count()))
        return self._stream(jobs, streams)

    def chat(
        self,
        messages: Conversation | Sequence[Conversation],
        params: Params = None,
        *,
        tools: Sequence[Mapping[str, Any]] | None = None,
        documents: Sequence[Mapping[str, Any]] | None = None,
        continue_final_message: bool = False,
        template_kwargs: Mapping[str, Any] | None = None,
    ) -> list[Result]:
        """A result for each conversation. Its outputs also have `content`, `reasoning` and `tool_calls`."""
        options: dict[str, Any] = {"tools": tools, "documents": documents, "template_kwargs": template_kwargs}
        return _collect(self._chat(messages, params, False, continue_final_message=continue_final_message, **options))

    def chat_stream(
        self,
        messages: Conversation | Sequence[Conversation],
        params: Params = None,
        *,
        tools: Sequence[Mapping[str, Any]] | None = None,
        documents: Sequence[Mapping[str, Any]] | None = None,
        continue_final_message: bool = False,
        template_kwargs: Mapping[str, Any] | None = None,
    ) -> Stream:
        """Like `generate_stream`, for conversations."""
        options: dict[str, Any] = {"tools": tools, "documents": documents, "template_kwargs": template_kwargs}
        return self._chat(messages, params, True, continue_final_message=continue_final_message, **options)

    def _chat(
        self, messages: Conversation | Sequence[Conversation], params: Params, streams: bool, **options: Any
    ) -> Stream:
        several = _is_list(messages) and len(messages) and _is_list(messages[0])
        chats = [{"messages": each} | options for each in (messages if several else [messages])]
        prepared = list(map(self._pipeline.prepare_chat, chats, _params_for_each(params, len(chats)), count()))
        stream = self._stream([job for job, _ in prepared], streams)
        return _with_reply_fields(stream, [fields for _, fields in prepared])

    def score(self, pairs: Iterable[tuple[Text, Text]], on_progress: Progress = None) -> list[Score]:
        """The log-probability of each (context, continuation). `on_progress` gets the number newly finished."""
        questions = [(context, [continuation]) for context, continuation in map(_pair, pairs)]
        return [score for (score,) in self.score_choices(questions, on_progress)]

    def score_choices(
        self, questions: Iterable[tuple[Text, Sequence[Text]]], on_progress: Progress = None
    ) -> list[list[Score]]:
        """Like `score`, for (context, continuations). All choices get the same context ids, so they compare."""
        by_prefix = sorted(enumerate(map(self._question, questions)), key=lambda numbered: numbered[1].context)
        scores = dict(self._scores(by_prefix, on_progress))
        return [scores[number] for number in range(len(scores))]

    def score_stream(
        self, questions: Iterable[tuple[Text, Sequence[Text]]], on_progress: Progress = None
    ) -> Generator[tuple[int, list[Score]], None, None]:
        """Each question's index and scores as it finishes. The questions are read only as the engine has room."""
        return self._scores(enumerate(map(self._question, questions)), on_progress)

    def _scores(
        self, questions: Iterable[tuple[int, _Question]], on_progress: Progress
    ) -> Generator[tuple[int, list[Score]], None, None]:
        with closing(self._driver.run(_slices(questions), _Slice.take, True, SLICES_AT_ONCE)) as updates:
            for finished, scores in updates:
                if on_progress and finished:
                    on_progress(finished)
                yield from scores

    def _question(self, question: tuple[Text, Sequence[Text]]) -> _Question:
        context, choices = _pair(question)
        if isinstance(choices, str) or not _is_list(choices) or not len(choices):
            raise TokenseamError("a question's continuations must be a list of at least one")
        parts: list[Any] = [context, *choices]
        if all(isinstance(part, str) for part in parts):
            context_ids, choices_ids = self.codec.encode_choices(parts[0], parts[1:])
            parts = [context_ids, *choices_ids]
        elif not all(map(_is_list, parts)):
            raise TokenseamError("a context and its continuations must all be text, or all be lists of ids")
        context_ids, *choices_ids = (self._pipeline.checked_ids("a scored pair", part) for part in parts)
        if not context_ids:
            raise TokenseamError("a context given as ids is empty: nothing is added to ids, so give at least one")
        fitted = self.codec.fit_choices(context_ids, choices_ids, self.max_model_len)
        return _Question(array("I", fitted), choices_ids, len(context_ids) - len(fitted))

    def _stream(self, jobs: list[Job], streams: bool = True) -> Stream:
        by_request: dict[Request, Job] = {job.request: job for job in jobs}
        with closing(self._driver.run(by_request, lambda request: by_request[request].take(), streams)) as updates:
            yield from filter(None, updates)


def _collect(stream: Stream) -> list[Result]:
    with closing(stream):
        return join_results(stream)


def _with_reply_fields(stream: Stream, fields: Sequence[ReplyFields]) -> Stream:
    with closing(stream):
        for piece in stream:
            yield fields[piece.prompt_index].added_to(piece)


def _params_for_each(params: Params, prompts: int) -> Sequence[SamplingParams]:
    each: Any = params if _is_list(params) else [SamplingParams() if params is None else params] * prompts
    if len(each) != prompts or not all(isinstance(one, SamplingParams) for one in each):
        raise TokenseamError(f"params must be one SamplingParams, or one for each of the {prompts} prompts")
    return list(each)


def _slices(questions: Iterable[tuple[int, _Question]]) -> Iterator[_Slice]:
    held: list[tuple[int, _Question]] = []
    tokens = 0
    for number, question in questions:
        held.append((number, question))
        tokens += sum(len(question.context) + len(choice) for choice in question.choices)
        if tokens >= SLICE_TOKENS:
            yield _Slice(held)
            held, tokens = [], 0
    if held:
        yield _Slice(held)


def _is_list(value: Any) -> bool:
    """Whether the value is a list, a tuple or an array."""
    return hasattr(value, "__len__") and hasattr(value, "__getitem__") and not isinstance(value, str | bytes | Mapping)


def _pair(value: Any) -> tuple[Any, Any]:
    if not _is_list(value) or len(value) != 2:
        raise TokenseamError("scoring takes a list of pairs, each a context and what continues it")
    return value[0], value[1]
