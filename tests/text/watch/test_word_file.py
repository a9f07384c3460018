import json
import logging

import pytest

from tokenseam import TokenseamError
from tokenseam.text.watch.word_file import parse_words, read_words


@pytest.fixture(autouse=True)
def _log_notices(caplog):
    caplog.set_level(logging.INFO, "tokenseam")


def read(tmp_path, name, content):
    (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_words(tmp_path / name)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.txt", "cat\nhot dog\ncafé"),
        ("a.txt", "\ufeffcat\r\n\r\n  hot dog \r\ncafé\r\n"),
        ("a.txt", "cat\rhot dog\rcafé\r"),
        ("a.txt", "Banned words:\n# pets\n- cat\n- hot dog\n* café\n"),
        ("a.txt", "cat, hot dog, café\n"),
        ("a.txt", "cat,\nhot dog,\ncafé\n"),
        ("a.tsv", "cat\thot dog\tcafé\n"),
        ("a.CSV", 'sep=;\nBad words;\n;\nWord;\n"cat";\nhot dog;\ncafé;\n'),
        ("a.csv", "id,Word,Why\n1,cat,pet\n2,,none\n3,hot dog\n4,café,\n"),
        ("a.tsv", "id\tphrase\n\tcat\n2\thot dog\n3\tcafé\n"),
        ("a.txt", "```text\ncat\nhot dog\ncafé\n```\n"),
        ("a.txt", "1. cat\n2) hot dog\n10.\tcafé\n"),
        ("a.md", "- [ ] cat\n- [x] hot dog\n- [ ] café\n"),
        ("a.txt", "“cat”, “hot dog”, “café”\n"),
        ("a.txt", "cat\u200b\n\ufeffhot\xa0dog\nca\xadfé\n"),
        ("a.txt", "cat\u2028hot dog\x0bcafé"),
        ("a.txt", "cat\uff1bhot dog\uff1bcafé"),
        ("a.csv", "word,why\ncat,rude; very\nhot dog,a\tb\ncafé,a | b\n"),
        ("a.json", '\ufeff["cat", " hot dog", "", "café"]'),
    ],
)
def test_as_people_save_it(tmp_path, name, content, caplog):
    assert read(tmp_path, name, content) == ["cat", "hot dog", "café"]
    assert caplog.messages == [f"banning 3 entries from {tmp_path / name}: 'cat', 'hot dog', 'café'"]


@pytest.mark.parametrize(
    ("text", "entries", "causes"),
    [
        ("cat*", ["cat*"], ["'cat*' is not read as a pattern"]),
        (
            "cat(s)\n\\bdog\\b\n/owl/i",
            ["cat(s)", "\\bdog\\b", "/owl/i"],
            ["'cat(s)' (like 2 more) is not read as a pattern"],
        ),
        ("dog - a pet", ["dog - a pet"], ["'dog - a pet' is one phrase, with what looks like a note"]),
        ("dog (pet)\ncat: a pet.", ["dog (pet)", "cat: a pet."], ["(like 1 more) is one phrase"]),
        ("\x1b[32mcat", ["\x1b[32mcat"], ["only with its control characters"]),
        ("cat/dog", ["cat/dog"], ["give each word its own line"]),
        ("cat, dog and zebra.", ["cat", "dog and zebra."], ["only with its punctuation", "'and' in 'dog and zebra'"]),
        ("cat, dog, or zebra", ["cat", "dog", "or zebra"], ["the 'or' in 'dog, or zebra'"]),
        ("1,000", ["1", "000"], ["'1,000' is split at its comma"]),
        ("Pets:\n•cat\n«dog»\n1.owl", ["Pets:", "•cat", "«dog»", "1.owl"], ["'Pets:' (like 3 more) matches only"]),
        ('"1,000", "cat*", "rock and roll", "Mr."', ["1,000", "cat*", "rock and roll", "Mr."], []),
        ("rock and roll\nC++\nC#\ne-mail\n'tis\n3.5", ["rock and roll", "C++", "C#", "e-mail", "'tis", "3.5"], []),
    ],
)
def test_entries_that_look_unintended_are_kept_and_named(text, entries, causes):
    words = parse_words(text, "the list")
    assert words.entries == entries
    for warning, cause in zip(words.warnings, causes, strict=True):
        assert cause in warning


@pytest.mark.parametrize(("name", "form"), [("a.txt", "{}"), ("a.csv", "word\n{}"), ("a.json", None)])
def test_a_long_list_is_summed_up_in_two_lines(tmp_path, caplog, name, form):
    words = [f"w{number}*" for number in range(2000)]
    assert read(tmp_path, name, form.format("\n".join(words)) if form else json.dumps(words)) == words
    summary, warning = caplog.messages
    assert summary == f"banning 2,000 entries from {tmp_path / name}: 'w0*', 'w1*', 'w2*', 'w3*', 'w4*', ..."
    assert warning.startswith(f"{tmp_path / name}: 'w0*' (like 1,999 more) is not read as a pattern")


def test_entries_that_only_look_like_layout(tmp_path):
    content = 'word\n#tag\n"well, well"\n-ish\n"1. FC"\n"a | b"\n*nods*\n<|end|>\n\'tis\n3.5\n";"\n'
    expected = ["word", "#tag", "well, well", "-ish", "1. FC", "a | b", "*nods*", "<|end|>", "'tis", "3.5", ";"]
    assert read(tmp_path, "a.txt", content) == expected


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.txt", "\n# nothing\n", "holds no words"),
        ("a.csv", "cat\ndog,rude\n", "line 2, could be one phrase"),
        ("a.csv", "word\nwell, well\n", "line 2, has more cells"),
        ("a.csv", "id,word\n", "holds no words"),
        ("a.txt", "cat, dog; bird\n", "line 1, could be one phrase"),
        ("a.csv", "Our list\nword\ncat\n", "line 2, could be a heading"),
        ("a.csv", '"hot\ndog"\n', "line 1"),
        ("a.txt", "café".encode("cp1252"), "UTF-8"),
        ("a.txt", "cat".encode("utf-16-le"), "UTF-8"),
        ("a.txt", "cat\n" + "a" * 200_000, "line 2"),
        ("a.json", '{"words": ["cat"]}', "list of strings"),
    ],
    ids=["empty", "columns", "wider", "heading", "mixed", "title", "broken", "cp1252", "utf-16", "long", "object"],
)
def test_an_unclear_file_is_refused(tmp_path, name, content, cause):
    with pytest.raises(TokenseamError, match=cause):
        read(tmp_path, name, content)


@pytest.mark.parametrize(
    "line",
    [
        '["cat", "dog"]',
        '{"word": "cat"}',
        "'cat', 'dog'",
        "| cat |",
        "cat|dog",
        "cat # pet",
        "- **cat**",
        "{\\rtf1 cat}",
    ],
)
def test_markup_that_would_never_fire_is_refused(tmp_path, line):
    with pytest.raises(TokenseamError, match="line 1, looks like markup"):
        read(tmp_path, "a.txt", line)


def test_a_missing_file(tmp_path):
    with pytest.raises(TokenseamError, match="cannot read"):
        read_words(tmp_path / "none.txt")


def test_a_home_folder_that_does_not_exist():
    with pytest.raises(TokenseamError, match="no word list at '~no-such-user/"):
        read_words("~no-such-user/words.txt")
