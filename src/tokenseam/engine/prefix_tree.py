"""The prefix cache: a radix tree over ids, exact to the token, that evicts its least recently used leaves first.

Only a leaf holds a cache, which covers its whole path. A prefix is served by forking any leaf below it. A recurrent or
sliding-window model resumes only where its state was saved, and that leaf may lack a state that another sequence saved.
So for such a model each saved position has a cache too.

The first id of a path is looked up together with a salt, so paths with different salts share no node.
"""

from __future__ import annotations

from bisect import bisect_left
from collections import OrderedDict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field

from tokenseam.runtimes.interface import Cache, Logprob, Runtime


@dataclass(slots=True, eq=False)
class _Node:
    ids: list[int]
    end: int
    parent: _Node | None
    key: Hashable = None
    """What it is found by among its parent's children."""
    children: dict[Hashable, _Node] = field(default_factory=dict)
    logprobs: list[Logprob | None] = field(default_factory=list)
    """The log-probabilities of `ids`, as far as they are known. A sequence's first token has None."""
    kept: dict[int, Cache] = field(default_factory=dict)
    """Caches that end within this node at a saved state, by their length."""


def shared_length(first: Sequence[int], second: Sequence[int]) -> int:
    for length, (a, b) in enumerate(zip(first, second, strict=False)):
        if a != b:
            return length
    return min(len(first), len(second))


def _key(ids: list[int], position: int, salt: str | None) -> Hashable:
    return ids[position] if position else (salt, ids[0])


class PrefixTree:
    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._root = _Node([], 0, None)
        self._leaves: OrderedDict[_Node, Cache] = OrderedDict()
        self._keepers: dict[_Node, None] = {}
        """The nodes that may have kept positions."""

    @property
    def caches(self) -> list[Cache]:
        return [*self._leaves.values(), *(cache for node in self._keepers for cache in node.kept.values())]

    def match(self, ids: list[int], salt: str | None) -> int:
        """The length of the longest prefix of `ids` that is cached."""
        return self._walk(ids, salt)[1]

    def resumable(self, ids: list[int], salt: str | None) -> int:
        """The length of the longest prefix of `ids`, all of which must match, from which the model can go on."""
        return self._best_start(ids, salt)[1] if ids and self._runtime.needs_snapshots else len(ids)

    def fork(self, ids: list[int], salt: str | None) -> Cache:
        """A new cache of exactly `ids`, which must be resumable."""
        if not ids:
            return self._runtime.new_cache()
        cache, _, leaf = self._best_start(ids, salt)
        self._leaves.move_to_end(leaf)
        return self._runtime.fork(cache, len(ids))

    def known_logprobs(self, ids: list[int], salt: str | None, top: int) -> list[Logprob]:
        """The log-probabilities of `ids[1:]`, as far as they are stored with at least `top` alternatives."""
        path, length = self._walk(ids, salt)
        stored: list[Logprob | None] = []
        for node in path:
            stored += node.logprobs
            if len(stored) < node.end:
                break
        known = []
        for logprob in stored[1:length]:
            if logprob is None or len(logprob.top) < top:
                break
            known.append(logprob._replace(top=logprob.top[:top]))
        return known

    def insert(self, ids: list[int], salt: str | None, cache: Cache, logprobs: Sequence[Logprob] = ()) -> None:
        """Add `ids`, a prefix of what `cache` holds. `logprobs` are those of `ids[1:]`, as far as they are known."""
        path, length = self._walk(ids, salt)
        if length < len(ids):
            if length < path[-1].end:
                path[-1] = self._split(path[-1], length)
            node = path[-1]
            if node in self._leaves:
                self._runtime.release(self._leaves.pop(node))
            # Even a leaf that only grows gets a new node, so that an old output is evicted before its prompt.
            key = _key(ids, length, salt)
            leaf = node.children[key] = _Node(ids[length:], len(ids), node, key)
            self._leaves[leaf] = self._runtime.store(cache, len(ids))
            path.append(leaf)
        elif path[-1] in self._leaves:
            self._leaves.move_to_end(path[-1])
        if self._runtime.needs_snapshots:
            self._keep_states(path, cache, len(ids))
        if logprobs:
            aligned = [None, *logprobs[: len(ids) - 1]]
            for node in path:
                known = aligned[node.end - len(node.ids) : node.end]
                node.logprobs[: len(known)] = known

    def evict(self) -> bool:
        """Drop one leaf, or return False if there is none."""
        if not self._leaves:
            return False
        leaf, cache = self._leaves.popitem(last=False)
        parent = leaf.parent
        assert parent is not None
        del parent.children[leaf.key]
        self._keepers.pop(leaf, None)
        for kept in leaf.kept.values():
            self._runtime.release(kept)
        if parent.children or parent is self._root:
            self._runtime.release(cache)
        else:
            self._runtime.truncate(cache, parent.end)
            self._leaves[parent] = cache
            self._leaves.move_to_end(parent, last=False)
        return True

    def _best_start(self, ids: list[int], salt: str | None) -> tuple[Cache, int, _Node]:
        """The cache that can resume furthest into `ids`, how far that is, and a leaf below them."""
        path = self._walk(ids, salt)[0]
        leaf = path[-1]
        while leaf.children:
            leaf = next(reversed(leaf.children.values()))
        best = self._leaves[leaf]
        most = self._runtime.resumable(best, len(ids))
        for node in reversed(path):
            if most >= min(node.end, len(ids)):
                break
            for position, cache in node.kept.items():
                if (length := self._runtime.resumable(cache, min(position, len(ids)))) > most:
                    best, most = cache, length
        return best, most, leaf

    def _keep_states(self, path: list[_Node], cache: Cache, length: int) -> None:
        runtime = self._runtime
        # The runtime evicts states as it needs to, and a cache without its state would only hold blocks.
        for node in list(self._keepers):
            for position in [each for each, kept in node.kept.items() if runtime.resumable(kept, each) < each]:
                runtime.release(node.kept.pop(position))
            if not node.kept:
                del self._keepers[node]
        for position in {*runtime.kept_positions(cache), length} - {0}:
            node = path[bisect_left(path, position, key=lambda node: node.end)]
            if position not in node.kept:
                node.kept[position], self._keepers[node] = runtime.store(cache, position), None

    def _walk(self, ids: list[int], salt: str | None) -> tuple[list[_Node], int]:
        """The nodes that `ids` enters, from the root, and how many of the ids match."""
        path, length = [self._root], 0
        while length < len(ids) and (node := path[-1].children.get(_key(ids, length, salt))):
            path.append(node)
            piece = ids[length : node.end]
            if piece != node.ids:
                return path, length + shared_length(piece, node.ids)
            length = node.end
        return path, length

    def _split(self, node: _Node, end: int) -> _Node:
        """Cut a node in two, and return the upper part."""
        cut = len(node.ids) - (node.end - end)
        upper = _Node(node.ids[:cut], end, node.parent, node.key, {node.ids[cut]: node}, node.logprobs[:cut])
        assert node.parent is not None
        node.parent.children[node.key] = upper
        node.key = node.ids[cut]
        node.ids, node.logprobs, node.parent = node.ids[cut:], node.logprobs[cut:], upper
        if node.kept:
            upper.kept = {position: node.kept.pop(position) for position in list(node.kept) if position <= end}
            self._keepers[upper] = None
        return upper
