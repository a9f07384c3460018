"""A small vocabulary, and ways to drive a watcher without an engine."""

from tokenseam.params import SamplingParams
from tokenseam.text.reply import Reply
from tokenseam.text.table import TokenTable
from tokenseam.text.watch.rules import compile_rules
from tokenseam.text.watch.watcher import TextWatcher
from tokenseam.watcher import Verdict

SPECIALS = ["<eos>", "<pad>", "<call>"]
EOS, PAD, CALL = range(3)


class ToyCodec:
    """Three special tokens, the given pieces, then every byte."""

    stop_token_ids = frozenset([EOS])

    def __init__(self, pieces=(), dummy_space=False):
        spelled = [as_bytes(piece) for piece in [*SPECIALS, *pieces]] + [bytes([byte]) for byte in range(256)]
        tokens = list(dict.fromkeys(spelled))
        specials = frozenset(range(len(SPECIALS)))
        self.table = TokenTable(tokens, specials, specials, dummy_space)
        self._ids = {data: token for token, data in enumerate(tokens)}

    def ids(self, *pieces):
        return [self._ids[as_bytes(piece)] for piece in pieces]

    def encode_literal(self, text):
        data, ids = text.encode(), []
        while data:
            piece = next(data[:n] for n in range(12, 0, -1) if self._ids.get(data[:n], 0) >= len(SPECIALS))
            ids.append(self._ids[piece])
            data = data[len(piece) :]
        return ids


def as_bytes(piece):
    return piece.encode() if isinstance(piece, str) else piece


def watch(codec, prompt="Say: ", reply=None, max_tokens=100, **options):
    rules = compile_rules(codec, SamplingParams(**options), codec.stop_token_ids)
    prompt_ids = codec.encode_literal(prompt) if isinstance(prompt, str) else prompt
    return TextWatcher(rules, prompt_ids, max_tokens, reply or Reply())


def allows(watcher, token):
    mask = watcher.mask()
    return mask is None or bool(token < len(mask) and mask[token])


def feed(watcher, ids):
    """Push ids that the mask must allow, up to the first verdict other than GO_ON."""
    verdict = Verdict.GO_ON
    for token in ids:
        assert allows(watcher, token), f"id {token} is masked after {watcher.token_ids}"
        if (verdict := watcher.push(token)) is not Verdict.GO_ON:
            break
    return verdict


def stream(watcher, ids):
    """The text that is taken after each id."""
    pieces = []
    for token in ids:
        verdict = feed(watcher, [token])
        pieces.append(watcher.take()[0])
        if verdict is Verdict.STOP:
            break
    return pieces
