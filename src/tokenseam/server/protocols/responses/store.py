"""Keeps recent responses in memory, so that a request can name one, or one of its items, in place of sending it."""

import json
import threading
from collections import OrderedDict
from collections.abc import Sequence
from typing import NamedTuple

from tokenseam.server import limits
from tokenseam.server.errors import ApiError
from tokenseam.server.json_text import to_json
from tokenseam.server.schema import Object


class _StoredResponse(NamedTuple):
    """All is kept as JSON, whose length is the memory that it takes."""

    response: str
    history: str
    """Every message before the response, so that it does not depend on an earlier one that may be dropped."""
    items: dict[str, str]

    @property
    def size(self) -> int:
        return len(self.response) + len(self.history) + sum(map(len, self.items.values()))


class ResponseStore:
    """The response that was used longest ago is dropped first. Any thread may call it."""

    def __init__(self) -> None:
        self._responses: OrderedDict[str, _StoredResponse] = OrderedDict()
        self._owners: dict[str, str] = {}
        self._size = 0
        self._lock = threading.Lock()

    def add(self, response: Object, history: list[Object]) -> None:
        items = {item["id"]: to_json(item) for item in response["output"]}
        stored = _StoredResponse(to_json(response), to_json(history), items)
        with self._lock:
            self._responses[response["id"]] = stored
            self._owners |= dict.fromkeys(items, response["id"])
            self._size += stored.size
            while self._size > limits.MAX_STORED_BYTES or len(self._responses) > limits.MAX_STORED_RESPONSES:
                self._drop(next(iter(self._responses)))

    def response_json(self, response_id: str) -> str:
        with self._lock:
            return self._used(response_id, "response_id").response

    def delete(self, response_id: str) -> None:
        with self._lock:
            self._used(response_id, "response_id")
            self._drop(response_id)

    def conversation(self, response_id: str) -> tuple[list[Object], list[Object]]:
        """The messages before a response, and its output items."""
        with self._lock:
            stored = self._used(response_id, "previous_response_id")
        return json.loads(stored.history), list(map(json.loads, stored.items.values()))

    def resolved(self, items: Sequence[Object]) -> list[Object]:
        """The items, with each reference replaced by the output item that it names."""
        found = {index: self._item(item.get("id"), index) for index, item in enumerate(items) if _is_reference(item)}
        if (size := sum(map(len, found.values()))) > limits.MAX_BODY_BYTES:
            raise ApiError(f"the input's references stand for {size:,} bytes, more than a body may have", "input")
        return [json.loads(found[index]) if index in found else item for index, item in enumerate(items)]

    def _item(self, item_id: object, index: int) -> str:
        with self._lock:
            if not isinstance(item_id, str) or item_id not in self._owners:
                raise _missing(f"item {item_id!r}", f"input[{index}]", "item_not_found")
            return self._used(self._owners[item_id], "input").items[item_id]

    def _used(self, response_id: str, param: str) -> _StoredResponse:
        if response_id not in self._responses:
            raise _missing(f"response {response_id!r}", param, f"{param.removesuffix('_id')}_not_found")
        self._responses.move_to_end(response_id)
        return self._responses[response_id]

    def _drop(self, response_id: str) -> None:
        stored = self._responses.pop(response_id)
        self._size -= stored.size
        for item_id in stored.items:
            del self._owners[item_id]


def _is_reference(item: Object) -> bool:
    return item.get("type") == "item_reference" or (item.get("type") is None and "id" in item and "role" not in item)


def _missing(what: str, param: str, code: str) -> ApiError:
    message = f"the {what} is not found, since only recent responses with store set are kept: send the whole input"
    return ApiError(message, param, status=404, code=code)
