import random
import re
from dataclasses import replace

import pytest
from watching import EOS, ToyCodec, allows, feed, stream, watch

from tokenseam import StructuredOutputsParams
from tokenseam.text.reply import Reasoning, Reply
from tokenseam.watcher import Verdict

PIECES = ["<t>", "</t>", "<", "t>", "</", ">\n", "t", ">", "\n", " ", "a", "a\n", "</t>a"]
CODEC = ToyCodec(PIECES)
YES = StructuredOutputsParams(choice=["yes"])


def thinks(opener="<t>", closer="</t>", opened=False):
    return Reply(fresh=True, reasoning=Reasoning(opener, closer, opened))


def allowed(watcher):
    return {CODEC.table.bytes_of(token) for token in watcher.mask().nonzero()[0]}


@pytest.mark.parametrize("opened", [False, True])
def test_stop_strings_count_in_the_answer_alone(opened):
    block = re.compile(r".*?(</t>\s*|\Z)" if opened else r"(\s*<t>.*?(</t>\s*|\Z))?", re.DOTALL)
    rng, stopped = random.Random(0), 0
    for _ in range(2000):
        pieces, stop = rng.choices(PIECES, k=rng.randint(1, 8)), rng.choice(["\n", "a", "<", ">\n", "t>a", " <"])
        text = "".join(pieces)
        cut = text.find(stop, block.match(text).end())
        watcher = watch(CODEC, reply=thinks(opened=opened), stop=[stop], bad_words=rng.choice([[], ["a z"]]))
        streamed = "".join(stream(watcher, [*CODEC.ids(*pieces), EOS]))
        assert (streamed, watcher.stop_reason) == ((text, None) if cut < 0 else (text[:cut], stop)), (pieces, stop)
        stopped += cut >= 0
    assert stopped > 200


def test_markers_that_are_special_tokens_show():
    watcher = watch(CODEC, reply=thinks("<pad>", "<call>"), stop=["a"])
    assert "".join(stream(watcher, CODEC.ids("<pad>", "a", "<call>", "t", "a"))) == "<pad>a<call>t"


def test_bans_hold_inside_reasoning():
    assert feed(watch(CODEC, reply=thinks(), bad_words=["a"]), CODEC.ids("<t>", "a", " ")) is Verdict.REWIND


def test_under_a_grammar_a_reply_may_reason_or_answer_at_once():
    assert allowed(watch(CODEC, reply=thinks(), structured_outputs=YES)) == {b"<t>", b"y"}


def test_under_a_grammar_reasoning_is_free_but_must_lead_to_the_answer():
    watcher = watch(CODEC, reply=thinks(opened=True), structured_outputs=YES)
    assert set(CODEC.table.token_bytes) - allowed(watcher) == {b"<eos>", b"</t>a"}
    feed(watcher, CODEC.ids("a", "</", "t"))
    assert not allows(watcher, *CODEC.ids(">\n"))
    feed(watcher, CODEC.ids(">"))
    assert allowed(watcher) == {b"y"}
    assert feed(watcher, [*CODEC.encode_literal("yes"), EOS]) is Verdict.STOP


@pytest.mark.parametrize("structure", [None, YES])
@pytest.mark.parametrize("closer", ["</t>", "</r>", "<call>", "<pad>to<call>", "◁/t▷"])
def test_a_budget_leaves_only_the_closer(closer, structure):
    rng = random.Random(0)
    for _ in range(30):
        thought = rng.choices(["a", "<", " "], k=3)
        reply = replace(thinks(closer=closer), reasoning_budget=4)
        watcher = watch(CODEC, reply=reply, structured_outputs=structure)
        feed(watcher, CODEC.ids("<t>", *thought[:2]))
        assert watcher.mask() is None or b"a" in allowed(watcher)
        feed(watcher, CODEC.ids(thought[2]))
        while not (text := b"".join(map(CODEC.table.bytes_of, watcher.token_ids))).endswith(closer.encode()):
            assert len(watcher.token_ids) < 20
            watcher.push(rng.choice(watcher.mask().nonzero()[0].tolist()))
        assert text.decode().removesuffix(closer).rstrip("<") == "<t>" + "".join(thought).rstrip("<")
        assert closer not in ("</t>", "<call>") or watcher.token_ids[4:] == CODEC.ids(closer)
        assert allowed(watcher) == {b"y"} if structure else watcher.mask() is None


def test_a_budget_waits_for_a_whole_character():
    watcher = watch(CODEC, reply=replace(thinks(opened=True), reasoning_budget=1))
    first, second = CODEC.encode_literal("é")
    watcher.push(first)
    assert watcher.mask() is None
    watcher.push(second)
    assert allowed(watcher) == {b"</t>"}
    watcher.finish()
    assert watcher.finish_reason == "length"


def test_an_opener_in_pieces_must_be_finished():
    watcher = watch(CODEC, reply=thinks("<at>"), structured_outputs=YES)
    feed(watcher, CODEC.ids("<", "a"))
    assert allowed(watcher) == {b"t>"}


def test_a_rewind_out_of_the_answer_lifts_the_grammar():
    watcher = watch(CODEC, reply=thinks(), structured_outputs=YES, bad_words=["a</t>yes"])
    assert feed(watcher, [*CODEC.encode_literal("<t> a"), *CODEC.ids("</t>", *"yes"), EOS]) is Verdict.REWIND
    assert feed(watcher, CODEC.ids("t", "</t>")) is Verdict.GO_ON
    assert allowed(watcher) == {b"y"}
