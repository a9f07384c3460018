"""A reply as a series of blocks, each of reasoning, text or one call, for the protocols that send it so."""

from abc import abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Literal

from tokenseam.job import Job
from tokenseam.params import StructuredOutputsParams
from tokenseam.results import Output, Result
from tokenseam.server.conversation import Conversation, prepare_conversation
from tokenseam.server.response import GenerationResponse
from tokenseam.server.sampling import sampling_params
from tokenseam.server.schema import GenerationRequest, Object
from tokenseam.server.service import Service
from tokenseam.text.replies.pieces import CallArguments, CallStart, Content, Piece, Thought

Kind = Literal["reasoning", "text", "call"]
_KINDS: dict[type, Kind] = {Thought: "reasoning", Content: "text", CallArguments: "call"}


@dataclass
class ReplyBlock:
    index: int
    kind: Kind
    name: str = ""
    call_id: str = ""
    deltas: list[str] = field(default_factory=list)
    is_cut: bool = False
    """Whether the reply reached its limit, or a stop string, inside this block."""

    @property
    def text(self) -> str:
        """For a call, the JSON of its arguments."""
        return "".join(self.deltas)


class BlockResponse(GenerationResponse):
    """A whole reply is built by running the stream's events, so the two cannot differ."""

    names_events = True

    def __init__(self, service: Service, request: GenerationRequest) -> None:
        super().__init__(service, request)
        self._options = request
        self.blocks: list[ReplyBlock] = []
        self.end: Output | None = None
        """The output's last piece, once it has come."""

    @abstractmethod
    def read_request(self) -> tuple[Conversation, StructuredOutputsParams | None]:
        """The chat, and the format of its answer."""

    @abstractmethod
    def block_started(self, block: ReplyBlock) -> Iterable[Object]: ...

    @abstractmethod
    def block_grew(self, block: ReplyBlock, text: str) -> Iterable[Object]: ...

    @abstractmethod
    def block_ended(self, block: ReplyBlock) -> Iterable[Object]: ...

    @abstractmethod
    def finished(self) -> Object:
        """The whole reply, after the last block has ended."""

    def prepare(self) -> list[Job]:
        conversation, shape = self.read_request()
        self.params = sampling_params(self._options, self.service.settings, shape)
        job, self._fields = prepare_conversation(self.service, conversation, self._options, self.params)
        return [job]

    def whole(self, results: Sequence[Result]) -> Object:
        list(self.events(*results))
        return self.finished()

    def events(self, result: Result) -> Iterator[Object]:
        (output,) = result.outputs
        for piece in self._fields.pieces(output):
            yield from self._add(piece)
        self.usage.reasoning = self._fields.reasoning_tokens
        if output.finish_reason:
            self.end = output
            if self.blocks:
                self.blocks[-1].is_cut = output.is_cut
                yield from self.block_ended(self.blocks[-1])

    def _add(self, piece: Piece) -> Iterator[Object]:
        if isinstance(piece, CallStart):
            yield from self._start(ReplyBlock(len(self.blocks), "call", piece.name, str(piece.id)))
        elif piece.text:
            kind = _KINDS[type(piece)]
            if not self.blocks or self.blocks[-1].kind != kind:
                yield from self._start(ReplyBlock(len(self.blocks), kind))
            self.blocks[-1].deltas.append(piece.text)
            yield from self.block_grew(self.blocks[-1], piece.text)

    def _start(self, block: ReplyBlock) -> Iterator[Object]:
        if self.blocks:
            yield from self.block_ended(self.blocks[-1])
        self.blocks.append(block)
        yield from self.block_started(block)
