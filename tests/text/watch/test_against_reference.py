"""Random outputs, judged token by token by a slow reference that rereads the whole text each time."""

import codecs
import random
import re
from collections import Counter, defaultdict

import pytest
from watching import EOS, PAD, ToyCodec, allows, feed, watch

from tokenseam import StructuredOutputsParams
from tokenseam.text.reply import Reasoning, Reply
from tokenseam.watcher import Verdict

CAT = "猫".encode()
PIECES = ["a", "b", " ", ".", "ab", " a", " b", "b ", "a.b", "ba b", "A", "ß", "s", "\n", "猫"]
PIECES += [CAT[:1], CAT[1:2], CAT[2:], CAT[1:] + b"a", b"b" + CAT[:2], CAT[2:] + CAT[:1]]
BANS = ["a", "b", "ab", "ba", "a b", "b a b", "a.", ".b", "猫", "a猫", "猫b", "猫猫", "ss", "aß", "A", "a a", "bab"]
STOPS = ["b", "\n", "ab", " a", "aab", "b b", "a.b", "猫a", ". ", "b a b", " a b."]
CODECS = [ToyCodec(PIECES), ToyCodec(PIECES, dummy_space=True)]


class Reference:
    def __init__(self, codec, prompt, fresh, max_tokens, options):
        self.table, self.options, self.max_tokens = codec.table, options, max_tokens
        self.prompt, self.fresh = "" if fresh else prompt, fresh
        self.fold = str.casefold if options["bad_words_ignore_case"] else str
        self.forbidden = defaultdict(set)

    def data(self, ids):
        data = b"".join(self.table.bytes_of(token) for token in ids if token not in self.table.special_ids)
        return data.removeprefix(b" ") if self.table.dummy_space and not self.prompt else data

    def text(self, ids, ended):
        return codecs.getincrementaldecoder("utf-8")("replace").decode(self.data(ids), ended)

    def first_stop(self, ids, text):
        least = self.options["min_tokens"]
        exempt = len(self.text(ids[:least], False)) if len(ids) > least else len(text)
        for end in range(exempt + 1, len(text) + 1):
            for stop in sorted(self.options["stop"], key=len, reverse=True):
                if text[:end].endswith(stop):
                    return stop, end if self.options["include_stop_str_in_output"] else end - len(stop)
        return None, len(text)

    def first_ban(self, ids, text, ended):
        """The start and end of the match that is known first, and of those the longest."""
        origins = [at for at, each in enumerate(self.prompt + text, -len(self.prompt)) for _ in self.fold(each)]
        folded, seam = self.fold(self.prompt + text), len(self.fold(self.prompt))
        rewound = [ids[:count] for count in range(len(ids)) if self.forbidden[tuple(ids[:count])]]
        word_starts = {seam, *(seam + len(self.fold(self.text(kept, False))) for kept in rewound)}

        def is_letter(at):
            return 0 <= at < len(folded) and folded[at] in "abAsß"

        found = []
        for phrase in self.options["bad_words"]:
            pattern = re.escape(self.fold(phrase)).replace(r"\ ", r"\s+")
            for start, end in (match.span(1) for match in re.finditer(f"(?=({pattern}))", folded)):
                if not self.options["bad_words_match_inside"]:
                    if start not in word_starts and is_letter(start - 1) and is_letter(start):
                        continue
                    if is_letter(end - 1) and (is_letter(end) or (end == len(folded) and not ended)):
                        continue
                if end > seam:
                    found.append((end, start))
        return (origins[min(found)[1]], origins[min(found)[0] - 1] + 1) if found else None

    def token_of(self, ids, position):
        """The token that holds the first byte of a character."""
        characters = range(len(self.data(ids)) + 1)
        text = self.text(ids, True)
        data = self.data(ids)
        start = max(
            at
            for at in characters
            if data[:at].decode(errors="replace") == text[:position]
            and data[at:].decode(errors="replace") == text[position:]
        )
        return next(count for count in range(len(ids)) if len(self.data(ids[: count + 1])) > start)

    def judge(self, ids):
        """The verdict, and the length to rewind to or the finished text with its reasons."""
        ended = ids[-1] == EOS or len(ids) == self.max_tokens
        text = self.text(ids, ended)
        stop, cut = self.first_stop(ids, text)
        ban = self.first_ban(ids, text[:cut], ended or stop)
        if ban and not (ended or stop or self.options["include_stop_str_in_output"]):
            may_be_cut = any(each.startswith(text[at:]) for each in self.options["stop"] for at in range(ban[1]))
            ban = None if may_be_cut else ban
        if ban:
            return Verdict.REWIND, self.token_of(ids, max(ban[0], 0))
        if ended or stop:
            return Verdict.STOP, (text[:cut], "stop" if stop or ids[-1] == EOS else "length", stop)
        return Verdict.GO_ON, None


def random_case(rng):
    options = {
        "bad_words": rng.sample(BANS, rng.choice([0, 1, 2, 4])),
        "bad_words_ignore_case": rng.random() < 0.3,
        "bad_words_match_inside": rng.random() < 0.2,
        "stop": rng.sample(STOPS, rng.choice([0, 1, 2])),
        "include_stop_str_in_output": rng.random() < 0.3,
        "min_tokens": rng.choice([0, 0, 3]),
    }
    return (
        rng.choice(CODECS),
        rng.choice(["", "a", "b ", "a.", "b a", "猫"]),
        rng.random() < 0.3,
        rng.randint(3, 16),
        options,
    )


@pytest.mark.parametrize("seed", range(4))
def test_every_verdict_mask_and_piece(seed):
    rng, seen = random.Random(seed), Counter()
    for _ in range(1500):
        codec, prompt, fresh, max_tokens, options = case = random_case(rng)
        reference = Reference(*case)
        watcher = watch(codec, prompt, Reply(fresh=fresh), max_tokens, **options)
        unstreamed = watcher.copy()
        vocabulary = [*codec.ids(*rng.sample(PIECES, 6), *PIECES[:3] * 2), EOS, PAD]
        ids, forbidden = [], reference.forbidden
        text, taken_ids, offsets = "", [], []
        while not watcher.finish_reason:
            masked = forbidden[tuple(ids)] | ({EOS} if len(ids) < options["min_tokens"] else set())
            assert {token for token in vocabulary if not allows(watcher, token)} == masked, case
            choices = [token for token in vocabulary if token not in masked]
            if not choices or rng.random() < 0.02:
                watcher.finish()
                unstreamed.finish()
                assert watcher.token_ids == ids[: len(watcher.token_ids)]
                assert watcher.stop_reason == "bad_words" or (watcher.token_ids == ids and not forbidden[tuple(ids)])
                expected, detail = None, None
            else:
                watcher.copy().push(rng.choice(choices))
                ids.append(rng.choice(choices))
                expected, detail = reference.judge(ids)
                assert watcher.push(ids[-1]) is unstreamed.push(ids[-1]) is expected, (case, ids)
                if expected is Verdict.REWIND:
                    first_token, ids = ids[detail], ids[:detail]
                    forbidden[tuple(ids)].add(first_token)
                assert watcher.token_ids == ids, case
            seen[expected] += 1
            watcher = watcher.copy()
            piece = watcher.take()
            text, taken_ids, offsets = text + piece[0], taken_ids + piece[1], offsets + piece[2]
            assert watcher.token_ids[: len(taken_ids)] == taken_ids, (case, ids)

        assert (text, taken_ids, offsets) == unstreamed.take(), (case, ids)
        assert watcher.take() == ("", [], [])
        assert taken_ids == watcher.token_ids and len(offsets) == len(taken_ids)
        assert offsets == sorted(offsets) and all(offset <= len(text) for offset in offsets)
        assert reference.first_ban(taken_ids, text, True) is None, (case, ids)
        if expected:
            assert (text, watcher.finish_reason, watcher.stop_reason) == detail, (case, ids)
        else:
            assert text == reference.text(taken_ids, True), (case, ids)
    assert min(seen.values()) > 50 and len(seen) == 4, seen


def test_rewinds_across_reasoning_leave_the_grammar_and_the_stream_as_if_never_made():
    pieces = ["a", "b", " ", ".", " a", "b ", "<", ">", "<>", "[", "]", "[]", "] a", "a["]
    toys, rng, rewinds = [ToyCodec(pieces), ToyCodec(pieces, dummy_space=True)], random.Random(0), 0
    for case in range(500):
        codec, regex = rng.choice(toys), rng.choice([None, "[ab .]{3,12}", "( ?[ab]+[.]){2,5}"])
        reply = Reply(fresh=rng.random() < 0.5, reasoning=Reasoning("<>", "[]", rng.random() < 0.3))
        options = {"stop": rng.sample(STOPS, rng.randint(0, 1)), "max_tokens": rng.randint(3, 24), "reply": reply}
        options["structured_outputs"] = regex and StructuredOutputsParams(regex=regex)
        bans = rng.sample(["a", "ab", "b a", "a.", "a[]b", "<>a", "] a", ". b b"], 3)
        watcher, vocabulary, text, ids = watch(codec, bad_words=bans, **options), codec.ids(*pieces), "", []
        while not watcher.finish_reason:
            straight = watch(codec, **options)
            feed(straight, watcher.token_ids)
            choices = [token for token in [*vocabulary, EOS] if allows(watcher, token)]
            unbanned = {token for token in [*vocabulary, EOS] if allows(straight, token)}
            assert set(choices) == unbanned - set(watcher._steps[-1].forbidden), case
            if choices:
                watcher.copy().push(rng.choice(choices))
                rewinds += watcher.push(rng.choice(choices)) is Verdict.REWIND
            else:
                watcher.finish()
            piece = watcher.take()
            text, ids = text + piece[0], ids + piece[1]
            assert watcher.token_ids[: len(ids)] == ids, case
        assert ids == watcher.token_ids, case
        for ban in bans:
            pattern = re.escape(ban).replace(r"\ ", " +")
            assert not re.search(rf"(?!(?<=\w)\w){pattern}(?!(?<=\w)\w)", text), (case, text)
    assert rewinds > 250
