"""/v1/chat/completions. A whole reply is built by the same code as a stream's deltas, so the two cannot differ."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from tokenseam.job import Job
from tokenseam.reply_fields import text_of, tool_call
from tokenseam.results import Output, Result
from tokenseam.server.conversation import Conversation, prepare_conversation, text_parts
from tokenseam.server.errors import ApiError
from tokenseam.server.limits import check_echo_size
from tokenseam.server.protocols.completions.choices import ChoicesResponse
from tokenseam.server.protocols.completions.logprobs import chat_logprobs, prompt_logprobs
from tokenseam.server.protocols.completions.schema import ChatReasoning, ChatRequest, Message, TemplateFields
from tokenseam.server.response import Usage
from tokenseam.server.schema import Object
from tokenseam.server.service import Service
from tokenseam.text.replies.pieces import CallArguments, CallStart, Content, Piece, Thought
from tokenseam.text.replies.switches import thinks_at


def conversation_of(messages: Sequence[Message], request: TemplateFields) -> Conversation:
    if request.continue_final_message and request.add_generation_prompt:
        message = "continue_final_message cannot work with add_generation_prompt: drop one"
        raise ApiError(message, "add_generation_prompt")
    listed = [message.model_dump(exclude_none=True) for message in messages]
    for index, each in enumerate(listed):
        if isinstance(each.get("content"), list):
            each["content"] = text_parts(each["content"], f"messages[{index}].content")
    thinking, reasoning = request.thinking, request.reasoning or ChatReasoning()
    effort = request.reasoning_effort or reasoning.effort
    switch = thinking.is_on if thinking else reasoning.enabled
    budgets = (thinking.budget_tokens if thinking else None, reasoning.max_tokens)
    return Conversation(
        messages=listed,
        tools=request.tools,
        documents=request.documents,
        add_generation_prompt=request.add_generation_prompt is not False,
        continue_final_message=request.continue_final_message,
        variables=request.chat_template_kwargs,
        thinks=thinks_at(effort) if switch is None else switch,
        effort=effort,
        reasoning_budget=min((each for each in budgets if each is not None), default=None),
    )


class ChatResponse(ChoicesResponse):
    id_prefix = "chatcmpl"
    whole_object, chunk_object = "chat.completion", "chat.completion.chunk"

    def __init__(self, service: Service, request: ChatRequest) -> None:
        super().__init__(service, request, 1)
        self._request = request
        self._has_opened = False
        self._calling: set[int] = set()

    def prepare(self) -> list[Job]:
        request = self._request
        if request.top_logprobs and not request.logprobs:
            raise ApiError("top_logprobs needs logprobs: set that to true", "top_logprobs")
        limits = {request.max_completion_tokens, request.max_tokens} - {None}
        if len(limits) > 1:
            raise ApiError("max_tokens and max_completion_tokens differ: give one of them", "max_tokens")
        params = self.params(
            max_tokens=next(iter(limits), None),
            logprobs=request.top_logprobs if request.logprobs else None,
            prompt_logprobs=request.prompt_logprobs,
        )
        conversation = replace(
            conversation_of(request.messages, request),
            tool_choice=request.tool_choice,
            parallel_tool_calls=request.parallel_tool_calls,
        )
        job, self._fields = prepare_conversation(self.service, conversation, request, params)
        check_echo_size(len(job.request.prompt), 1, request.prompt_logprobs)
        return [job]

    def fields(self, results: Sequence[Result]) -> Object:
        (result,) = results
        choices = []
        for output in result.outputs:
            delta, rest = self._read(output)
            for call in delta.get("tool_calls", ()):
                del call["index"]
            message = {"role": "assistant", "content": None if "tool_calls" in delta else "", "refusal": None} | delta
            choices.append({"index": output.index, "message": message} | rest)
        return {"choices": iter(choices), "prompt_logprobs": None} | self._about_prompt(result)

    def chunks(self, result: Result) -> Iterator[Object]:
        if not self._has_opened:
            self._has_opened = True
            # Open every choice first and in order, as OpenAI's client needs. An output's first text may come much
            # later.
            opening = {"delta": {"role": "assistant", "content": ""}, "logprobs": None, "finish_reason": None}
            usage = self.chunk_usage(Usage(self.usage.prompt, self.usage.cached))
            # Beams all arrive at the end, and bans or a grammar may have left fewer than were asked for.
            for index in range(len(result.outputs) if self._request.use_beam_search else self._request.n):
                yield {"choices": [{"index": index} | opening]} | usage | ({} if index else self._about_prompt(result))
        for output in result.outputs:
            delta, rest = self._read(output)
            if delta or output.finish_reason or self._request.logprobs or self._request.return_token_ids:
                yield {"choices": [{"index": output.index, "delta": delta} | rest]}

    def _read(self, output: Output) -> tuple[Object, Object]:
        """What an output adds to its message, and the other fields of its choice."""
        request = self._request
        delta = _delta(self._fields.pieces(output), request.include_reasoning)
        self.usage.reasoning = self._fields.reasoning_tokens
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


def _delta(pieces: Sequence[Piece], include_reasoning: bool) -> Object:
    calls: dict[int, Object] = {}
    for piece in pieces:
        match piece:
            case CallStart(index, name, call_id):
                calls[index] = {"index": index} | tool_call(str(call_id), name, "")
            case CallArguments(index, text):
                call = calls.setdefault(index, {"index": index, "function": {"arguments": ""}})
                call["function"]["arguments"] += text
    content, thought = text_of(pieces, Content), text_of(pieces, Thought) if include_reasoning else ""
    # Some clients read `reasoning` and others `reasoning_content`.
    delta = {"content": content, "reasoning": thought, "reasoning_content": thought, "tool_calls": [*calls.values()]}
    return {key: value for key, value in delta.items() if value}
