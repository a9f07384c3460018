import unicodedata

import pytest
from watching import EOS, PAD, ToyCodec, allows, feed, stream, watch

from tokenseam import LLM, SamplingParams, TokenseamError
from tokenseam.text.reply import Reply
from tokenseam.text.watch.bans import MAX_PHRASE_LENGTH
from tokenseam.text.watch.watcher import FREE_REWINDS, REWINDS_PER_TOKEN, TOKENS_PER_REWIND
from tokenseam.watcher import Verdict

BYTES = ToyCodec()
WORDS = ToyCodec([" a", " cat", " hot", " dog", " tea", "alog", " c", "at"])


def fires(word, text, **options):
    return feed(watch(BYTES, bad_words=[word], **options), [*BYTES.encode_literal(text), EOS]) is Verdict.REWIND


@pytest.mark.parametrize(
    ("word", "text"),
    [
        ("cat", "the cat's"),
        ("cat", "_cat_"),
        ("cat", "一只cat在"),
        ("cat", "cat\ufe0f"),
        ("  cat\n", "cat"),
        ("hot dog", "hot \n\u00a0dog"),
        ("C++", "C++17"),
        ("don't", "I don\u2019t."),
        ("don\u2019t", "I don't."),
        ("e-mail", "an e\u2011mail"),
        ("猫", "小猫咪"),
        ("แมว", "ฉันรักแมวมาก"),
        ("кот", "мой кот."),
        ("café", unicodedata.normalize("NFD", "café")),
        (unicodedata.normalize("NFD", "café"), "café"),
    ],
)
def test_matches(word, text):
    assert fires(word, text)


@pytest.mark.parametrize(
    ("word", "text"),
    [
        ("cat", "cats bobcat cat5 Cat caté"),
        ("cafe", unicodedata.normalize("NFD", "café")),
        ("hot dog", "hotdog, hot-dog, shot dog"),
        ("кот", "который"),
        ("कम", "कमी"),
        ("Phone", "iPhone"),
        ("Donald", "McDonald"),
        ("Java", "JavaScript"),
        ("Name", "getName()"),
    ],
)
def test_other_words(word, text):
    assert not fires(word, text)


@pytest.mark.parametrize(("word", "text"), [("straße", "STRASSE"), ("ΟΔΟΣ", "οδος"), ("Кот", "кОТ")])
def test_ignoring_case_folds_every_script(word, text):
    assert fires(word, text, bad_words_ignore_case=True)
    assert not fires(word, text)


def test_a_rewind_forbids_the_first_token_of_the_match_there_only():
    watcher = watch(WORDS, bad_words=["cat"])
    assert feed(watcher, [*WORDS.ids(" a", " c"), PAD, *WORDS.ids("at", ".")]) is Verdict.REWIND
    assert watcher.token_ids == WORDS.ids(" a")
    assert (~watcher.mask()).nonzero()[0].tolist() == WORDS.ids(" c")
    feed(watcher, WORDS.ids(" tea"))
    assert watcher.mask() is None


@pytest.mark.parametrize("word", ["Paris", "paris", "Париж"])
def test_a_rewind_does_not_let_the_word_join_the_one_before_it(word):
    codec = ToyCodec(["of", f" {word}"])
    watcher = watch(codec, bad_words=[word])
    assert feed(watcher, codec.ids("of", f" {word}", ".")) is Verdict.REWIND
    assert feed(watcher.copy(), codec.encode_literal(f"{word}.")) is Verdict.REWIND
    assert feed(watcher.copy(), codec.encode_literal(f"{word}ian.")) is Verdict.GO_ON
    assert feed(watcher, codec.encode_literal(f"ten{word}.")) is Verdict.GO_ON


def test_a_real_model_does_not_get_round_a_ban_by_dropping_the_space(smollm):
    llm, params = LLM(smollm, dtype="float32"), SamplingParams(temperature=0, max_tokens=12, bad_words=["Paris"])
    prompt = llm.codec.encode_chat([{"role": "user", "content": "What is the capital of France?"}])
    assert llm.generate([prompt], params)[0].outputs[0].text.startswith("The capital of France is indeed the city of S")


def test_a_banned_word_in_the_prompt_does_not_fire():
    assert feed(watch(WORDS, "a cat", bad_words=["cat"]), [*WORDS.ids("."), EOS]) is Verdict.STOP


def test_a_fresh_reply_completes_nothing_of_the_prompt():
    ids = [*WORDS.ids(" dog"), EOS]
    assert feed(watch(WORDS, "hot", bad_words=["hot dog"]), ids) is Verdict.REWIND
    assert feed(watch(WORDS, "hot", Reply(fresh=True), bad_words=["hot dog"]), ids) is Verdict.STOP


def test_a_stream_holds_back_only_what_may_be_withdrawn():
    ids = WORDS.ids(" a", " hot", " tea", " cat", "alog")
    assert stream(watch(WORDS, bad_words=["hot dog", "cat"]), ids) == [" a", "", " hot tea", "", " catalog"]


def test_at_the_bound_the_output_ends_before_the_match():
    spellings = [f" cat {number}" for number in range(200)]
    codec = ToyCodec([" a", *spellings])
    watcher = watch(codec, bad_words=["cat"])
    feed(watcher, codec.ids(" a"))
    rewinds = next(count for count, token in enumerate(codec.ids(*spellings)) if watcher.push(token) is Verdict.STOP)
    assert rewinds == FREE_REWINDS + 2 * REWINDS_PER_TOKEN
    assert (watcher.take()[0], watcher.finish_reason, watcher.stop_reason) == (" a", "stop", "bad_words")


def test_long_rewinds_use_up_the_bound_sooner():
    starts, gap = [f"{number} hot" for number in range(2000)], 200
    codec = ToyCodec([*starts, " dog."])
    watcher, pushed = watch(codec, bad_words=["hot dog"], max_tokens=1000), 0
    for start in starts:
        pushed += gap + 2
        if feed(watcher, codec.ids(start, *" " * gap, " dog.")) is Verdict.STOP:
            break
    assert watcher.stop_reason == "bad_words"
    assert pushed < 1.2 * TOKENS_PER_REWIND * (FREE_REWINDS + REWINDS_PER_TOKEN * gap)


def test_ending_before_a_match_uncovers_no_other():
    watcher = watch(WORDS, bad_words=["cat", "catalog"])
    feed(watcher, WORDS.ids(" a", " cat"))
    assert feed(watcher, WORDS.ids("alog")) is Verdict.GO_ON
    watcher.finish()
    assert (watcher.take()[0], watcher.stop_reason) == (" a", "bad_words")


def test_a_copy_rewinds_alone():
    watcher = watch(WORDS, bad_words=["cat"])
    feed(watcher, WORDS.ids(" cat"))
    assert feed(watcher.copy(), WORDS.ids(".")) is Verdict.REWIND
    assert watcher.token_ids == WORDS.ids(" cat")
    assert allows(watcher, *WORDS.ids(" cat"))


def test_an_overlong_phrase_is_refused():
    assert fires("a" * MAX_PHRASE_LENGTH, "b " + "a" * MAX_PHRASE_LENGTH, max_tokens=999)
    with pytest.raises(TokenseamError, match="longer than 256"):
        watch(BYTES, bad_words=["a" * (MAX_PHRASE_LENGTH + 1)])
