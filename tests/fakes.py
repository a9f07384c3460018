"""A runtime whose "model" is a function of the ids, for exact tests of everything above the runtime."""

import zlib

import numpy as np

from tokenseam import LLM
from tokenseam.engine.local import LocalEngine
from tokenseam.engine.speculation import DraftModel, PromptLookup
from tokenseam.pipeline import Pipeline
from tokenseam.runtimes.hybrid import HybridRuntime
from tokenseam.runtimes.interface import ChunkResult
from tokenseam.runtimes.logprobs import reduce_targets
from tokenseam.runtimes.paged import PagedRuntime
from tokenseam.watcher import Verdict


class FakeRuntime(PagedRuntime):
    """Keeps ids in its blocks and reads each context back from them, so that a wrong block gives wrong logits."""

    def __init__(self, logits_of, vocab_size, block_count=1024, block_size=8, parameters=100):
        super().__init__(block_count, block_size)
        self.logits_of = logits_of
        self.vocab_size = vocab_size
        self.parameters = parameters
        self.slots = np.full((block_count, block_size), -1)
        self.step_sizes = []

    def copy_block(self, source, target, tokens):
        self.slots[target, :tokens] = self.slots[source, :tokens]

    def forward(self, chunks):
        self.step_sizes.append(sum(len(chunk.ids) for chunk in chunks))
        for chunk in chunks:
            assert chunk.ids
            assert all(0 <= token < self.vocab_size for token in chunk.ids)
            for token in chunk.ids:
                block, slot = divmod(chunk.cache.length, self.block_size)
                self.slots[chunk.cache.blocks[block], slot] = token
                chunk.cache.length += 1
        return [self._answer(chunk) for chunk in chunks]

    def _answer(self, chunk):
        ids = self.slots[chunk.cache.blocks].ravel()[: chunk.cache.length].tolist()
        count = len(chunk.ids)

        def logits(rows):
            return np.array([self.logits_of(ids[: len(ids) - count + row + 1]) for row in rows], np.float32)

        scored = logits(dict.fromkeys(row for row, _ in chunk.targets))
        return ChunkResult(
            logits(range(count - chunk.logit_rows, count)), reduce_targets(scored, chunk.targets, chunk.top)
        )


class FakeHybridRuntime(HybridRuntime):
    """Each layer reads the context from its own memory, and all must agree with the ids in the ordinary blocks.

    A state is all the ids so far. A sliding entry is a digest of them, as a real key depends on all before it.
    """

    def __init__(self, logits_of, vocab_size, block_count=1024, block_size=8, parameters=100, **pools):
        super().__init__(block_count, block_size, **pools)
        self.logits_of = logits_of
        self.vocab_size = vocab_size
        self.parameters = parameters
        self.slots = np.full((block_count, block_size), -1)
        self.sliding = np.full((self.sliding_block_count, block_size), -1)
        self.states = {}
        self.step_sizes = []

    copy_block = FakeRuntime.copy_block
    _answer = FakeRuntime._answer

    def copy_sliding_block(self, source, target, tokens):
        self.sliding[target] = -1
        self.sliding[target, :tokens] = self.sliding[source, :tokens]

    def forward(self, chunks):
        self.step_sizes.append(sum(len(chunk.ids) for chunk in chunks))
        plans = self.plan_states(chunks)
        written = [slot for plan in plans for _, slot in plan.writes]
        assert len(written) == len(set(written))
        for chunk, plan in zip(chunks, plans, strict=True):
            if self.state_slots:
                assert plan.writes[-1][0] == len(chunk.ids) - 1
                assert plan.start not in set(written) - {plan.writes[-1][1]}
            self._write(chunk, plan)
        for chunk in chunks:
            self._check_window(chunk)
        self.advance(chunks, plans)
        return [self._answer(chunk) for chunk in chunks]

    def _write(self, chunk, plan):
        cache, writes = chunk.cache, dict(plan.writes)
        ids = tuple(self.slots[cache.blocks].ravel()[: cache.length].tolist())
        if self.state_slots:
            assert ids == (() if plan.start is None else self.states[plan.start])
        for row, token in enumerate(chunk.ids):
            block, place = divmod(len(ids), self.block_size)
            ids += (token,)
            self.slots[cache.blocks[block], place] = token
            if self.sliding_window:
                assert cache.sliding_blocks[block] >= 0
                self.sliding[cache.sliding_blocks[block], place] = hash(ids)
            if row in writes:
                self.states[writes[row]] = ids

    def _check_window(self, chunk):
        cache = chunk.cache
        ids = tuple(self.slots[cache.blocks].ravel()[: cache.length + len(chunk.ids)].tolist())
        for position in range(max(cache.length + 1 - self.sliding_window, 0), len(ids)) if self.sliding_window else ():
            block, place = divmod(position, self.block_size)
            assert cache.sliding_blocks[block] >= 0
            assert self.sliding[cache.sliding_blocks[block], place] == hash(ids[: position + 1])


def random_model(vocab_size, memory=None, spread=2.0):
    """Logits that are a random function of the last `memory` ids, or of them all."""

    def logits_of(ids):
        seed = zlib.crc32(np.array(ids[-memory:] if memory else ids).tobytes())
        return (spread * np.random.default_rng(seed).standard_normal(vocab_size)).astype(np.float32)

    return logits_of


class IdWatcher:
    """Stops at an id or a length, and bans one run of ids by rewinding to its start."""

    def __init__(self, max_tokens, stop_id=None, banned=()):
        self.max_tokens, self.stop_id, self.banned = max_tokens, stop_id, list(banned)
        self.token_ids = []
        self.forbidden = set()

    def mask(self):
        here = [path[-1] for path in self.forbidden if list(path[:-1]) == self.token_ids]
        return ~np.isin(np.arange(1024), here) if here else None

    def push(self, token):
        self.token_ids.append(token)
        if self.banned and self.token_ids[-len(self.banned) :] == self.banned:
            start = len(self.token_ids) - len(self.banned)
            self.forbidden.add(tuple(self.token_ids[: start + 1]))
            del self.token_ids[start:]
            return Verdict.REWIND
        return Verdict.STOP if token == self.stop_id or len(self.token_ids) == self.max_tokens else Verdict.GO_ON

    def finish(self):
        pass

    def copy(self):
        twin = IdWatcher(self.max_tokens, self.stop_id, self.banned)
        twin.token_ids, twin.forbidden = list(self.token_ids), set(self.forbidden)
        return twin


def run(engine, *requests):
    for request in requests:
        engine.add(request)
    while engine.busy:
        engine.step()
    engine.check_integrity()
    for request in requests:
        if request.error:
            raise request.error
        assert request.done


def fake_llm(codec, logits_of, draft_logits_of=None, prompt_lookup=False, window=2048, **pools):
    size = len(logits_of([0]))
    runtime = FakeHybridRuntime(logits_of, size, **pools) if pools else FakeRuntime(logits_of, size)
    speculator = PromptLookup(0.12) if prompt_lookup else None
    if draft_logits_of:
        draft = FakeRuntime(draft_logits_of, len(draft_logits_of([0])), parameters=1)
        speculator = DraftModel(draft, window, runtime, 0.12)
    llm = LLM.__new__(LLM)
    llm._attach(Pipeline("fake", codec, LocalEngine(runtime, speculator), window, "fake", "float32"))
    return llm
