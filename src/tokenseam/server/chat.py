"""/v1/chat/completions. A whole reply is built by the same code as a stream's deltas, so the two cannot differ."""

from collections.abc import Iterable, Iterator, Sequence

from tokenseam.job import Job
from tokenseam.results import Output, Result
from tokenseam.server.errors import ApiError
from tokenseam.server.limits import check_echo_size
from tokenseam.server.logprobs import chat_logprobs, prompt_logprobs
from tokenseam.server.response import GenerationResponse
from tokenseam.server.schema import ChatRequest, Object
from tokenseam.server.service import Service
from tokenseam.server.translation import chat_arguments, sampling_params
from tokenseam.text.replies.parser import ReplyParser
from tokenseam.text.replies.pieces import CallArguments, CallStart, Content, Piece, Thought, new_call_id


class ChatResponse(GenerationResponse):
    id_prefix = "chatcmpl"
    whole_object, chunk_object = "chat.completion", "chat.completion.chunk"

    def __init__(self, service: Service, request: ChatRequest) -> None:
        super().__init__(service, request, 1)
        self._request, self._pipeline = request, service.pipeline
        self._parsers: list[ReplyParser] = []
        self._has_opened = False
        self._calling: set[int] = set()

    def prepare(self) -> list[Job]:
        request, pipeline = self._request, self._pipeline
        if request.top_logprobs and not request.logprobs:
            raise ApiError("top_logprobs needs logprobs: set that to true", "top_logprobs")
        limits = {request.max_completion_tokens, request.max_tokens} - {None}
        if len(limits) > 1:
            raise ApiError("max_tokens and max_completion_tokens differ: give one of them", "max_tokens")
        chat = chat_arguments(pipeline, request.messages, request)
        params = sampling_params(
            request,
            max_tokens=next(iter(limits), None),
            logprobs=request.top_logprobs if request.logprobs else None,
            prompt_logprobs=request.prompt_logprobs,
        )
        job, plan = pipeline.prepare_chat(chat, params, 0, request.tool_choice, request.parallel_tool_calls)
        check_echo_size(len(job.request.prompt), 1, request.prompt_logprobs)
        self._parsers = [plan.parser() for _ in range(request.n)]
        return [job]

    def whole(self, results: Sequence[Result]) -> Object:
        (result,) = results
        choices = []
        for output in result.outputs:
            delta, rest = self._read(output)
            for call in delta.get("tool_calls", ()):
                del call["index"]
            message = {"role": "assistant", "content": None if "tool_calls" in delta else "", "refusal": None} | delta
            choices.append({"index": output.index, "message": message} | rest)
        return {"choices": choices} | self._about_prompt(result)

    def chunks(self, result: Result) -> Iterator[Object]:
        if not self._has_opened:
            self._has_opened = True
            # Open every choice first and in order, as OpenAI's client needs. An output's first text may come much
            # later.
            opening = {"delta": {"role": "assistant", "content": ""}, "logprobs": None, "finish_reason": None}
            # Beams all arrive at the end, and bans or a grammar may have left fewer than were asked for.
            for index in range(len(result.outputs) if self._request.use_beam_search else self._request.n):
                yield {"choices": [{"index": index} | opening]} | ({} if index else self._about_prompt(result))
        for output in result.outputs:
            delta, rest = self._read(output)
            if delta or output.finish_reason or self._request.logprobs or self._request.return_token_ids:
                yield {"choices": [{"index": output.index, "delta": delta} | rest]}

    def _read(self, output: Output) -> tuple[Object, Object]:
        """What an output adds to its message, and the other fields of its choice."""
        request, parser = self._request, self._parsers[output.index]
        pieces = parser.feed(output.text) + (parser.finish(output.is_cut) if output.finish_reason else [])
        delta = _delta(pieces, request.include_reasoning)
        logprobs = chat_logprobs(output.logprobs or (), request.return_tokens_as_token_ids)
        rest = {"logprobs": logprobs if request.logprobs else None} | self.ending(output)
        if "tool_calls" in delta:
            self._calling.add(output.index)
        if not output.is_cut and output.index in self._calling:
            rest["finish_reason"] = "tool_calls"
        return delta, rest

    def _about_prompt(self, result: Result) -> Object:
        fields: Object = {}
        if self._request.return_token_ids:
            fields["prompt_token_ids"] = result.prompt_token_ids
        if self._request.prompt_logprobs is not None:
            fields["prompt_logprobs"] = prompt_logprobs(result.prompt_logprobs or (), self._request.prompt_logprobs)
        return fields


def _delta(pieces: Iterable[Piece], include_reasoning: bool) -> Object:
    content, thought = "", ""
    calls: dict[int, Object] = {}
    for piece in pieces:
        match piece:
            case Content(text):
                content += text
            case Thought(text) if include_reasoning:
                thought += text
            case CallStart(index, name, call_id):
                function = {"name": name, "arguments": ""}
                calls[index] = {
                    "index": index,
                    "id": call_id or new_call_id(),
                    "type": "function",
                    "function": function,
                }
            case CallArguments(index, text):
                calls.setdefault(index, {"index": index, "function": {"arguments": ""}})["function"]["arguments"] += (
                    text
                )
    # Some clients read `reasoning` and others `reasoning_content`.
    delta = {"content": content, "reasoning": thought, "reasoning_content": thought, "tool_calls": [*calls.values()]}
    return {key: value for key, value in delta.items() if value}
