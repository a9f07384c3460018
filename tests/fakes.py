"""A runtime whose "model" is a function of the ids, for exact tests of everything above the runtime."""

import zlib

import numpy as np

from tokenseam import LLM
from tokenseam.engine.engine import Engine
from tokenseam.engine.speculation import DraftModel, PromptLookup
from tokenseam.pipeline import Pipeline
from tokenseam.runtimes.interface import ChunkResult
from tokenseam.runtimes.logprobs import reduce_targets
from tokenseam.runtimes.paged import BlockPool
from tokenseam.watcher import Verdict


class FakeRuntime(BlockPool):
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


def fake_llm(codec, logits_of, draft_logits_of=None, prompt_lookup=False, window=2048):
    size = len(logits_of([0]))
    runtime = FakeRuntime(logits_of, size)
    speculator = PromptLookup("float32") if prompt_lookup else None
    if draft_logits_of:
        draft = FakeRuntime(draft_logits_of, len(draft_logits_of([0])), parameters=1)
        speculator = DraftModel(draft, window, runtime, "float32")
    llm = LLM.__new__(LLM)
    llm._attach(Pipeline("fake", codec, Engine(runtime, speculator), window, "fake", "float32"))
    return llm
