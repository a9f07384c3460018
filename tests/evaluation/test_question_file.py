import json

import pytest

from tokenseam import TokenseamError
from tokenseam.evaluation.suites.question_file import read_questions

EXPECTED = [("Ice, once warm, is", ["wet", "dry", 'so "hot"'], 0), ("Bees make", ["silk", "honey"], 1)]
CLEAN = 'question,A,B,C,answer\n"Ice, once warm, is",wet,dry,"so ""hot""",A\nBees make,silk,honey,,B\n'
SEMICOLONS = 'question;A;B;C;answer\nIce, once warm, is;wet;dry;"so ""hot""";A\nBees make;silk;honey;;B\n'


def answered(first, second, text=CLEAN):
    return text.replace(",A\n", f",{first}\n").replace(",B\n", f",{second}\n")


def lines(*records):
    return "".join(json.dumps(record) + "\n" for record in records)


@pytest.fixture
def read(tmp_path):
    def read(content, answers_as=None, name="set.csv"):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return [question[1:] for question in read_questions(tmp_path / name, answers_as)]

    return read


FORMS = {
    "clean": CLEAN,
    "semicolons": SEMICOLONS,
    "tabs": SEMICOLONS.replace(";", "\t"),
    "bom and crlf": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "old mac": CLEAN.replace("\n", "\r"),
    "header case": CLEAN.replace("question,A,B,C,answer", " Question ,Option a,OPTION_B,choice c,Correct Answer"),
    "blank rows": "\n,,,,\n" + CLEAN.replace("\nBees", "\n\n , ,,,\nBees") + ",,,,\n\n",
    "title rows": 'sep=;\nOur "quiz", week 1;;;;\n;;;;\n' + SEMICOLONS,
    "empty columns": "".join(f",{line},\n" for line in CLEAN.splitlines()),
    "repeated header": CLEAN.replace("\nBees", "\nquestion,A,B,C,answer\nBees"),
    "numbered": "Question #,Question text,A,B,C,Answer #\n1,"
    + answered(1, 2).split("\n", 1)[1].replace("Bees", "2,Bees"),
    "other order": 'answer,C,B,A,question\nA,"so ""hot""",dry,wet,"Ice, once warm, is"\nB,,honey,silk,Bees make',
    "letters as typed": answered("a)", "(B)"),
    "full width": answered("Ａ", "ｂ"),
    "scientific": answered("1.00E+00", "2E+00"),
    "from 0": answered(0, 1),
    "from 1": answered(1, "2.0"),
    "text": answered("wet", " Honey "),
    "mixed": answered("A", "honey"),
    "json lines": lines(*({"question": q, "choices": choices, "answer": at} for q, choices, at in EXPECTED)),
    "json lines from Windows": "\ufeff"
    + "".join(json.dumps({"question": q, "choices": c, "answer": str(at)}) + "\r\n\r\n" for q, c, at in EXPECTED),
    "json array": json.dumps([{"question": q, "choices": c, "answer": at} for q, c, at in EXPECTED], indent=2),
    "arc": lines(
        *(
            {
                "id": "x",
                "question": {"stem": q, "choices": [{"text": c, "label": n} for c, n in zip(cs, labels, strict=False)]},
                "answerKey": labels[at],
            }
            for (q, cs, at), labels in zip(EXPECTED, ("ABC", "12"), strict=True)
        )
    ),
    "arc on the Hub": lines(
        *({"question": q, "choices": {"text": c, "label": [*"123"]}, "answerKey": "123"[at]} for q, c, at in EXPECTED)
    ),
    "json columns": lines(
        {"Question": EXPECTED[0][0], "A": "wet", "B": "dry", "C": 'so "hot"', "Answer": "A"},
        {"Question": "Bees make", "A": "silk", "B": "honey", "C": None, "Answer": "B"},
    ),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same_questions(read, form):
    assert read(FORMS[form]) == EXPECTED


FAULTS = {
    "has no header": "Ice is,wet,dry,A\n",
    "line 1: .* the header comes later, on line 2": "Bees make,silk,honey,B\nquestion,A,B,answer\nWater is,wet,dry,A\n",
    "holds no questions": "question,A,B,answer\n",
    "line 1: no columns name the answer": "question,A,B\nq,a,b\n",
    "line 1: the choices' columns are 'A', 'C'": "question,A,C,answer\nq,a,b,A\n",
    "line 1: 2 columns name the answer": "question,A,B,answer,Answer\nq,a,b,A,B\n",
    "line 2: a cell is under no column's name": CLEAN.replace('"Ice, once warm, is"', "Ice, once warm, is"),
    "line 3: the row ends before its answer": CLEAN.replace("honey,,B", "honey,B"),
    "line 3: not valid CSV": CLEAN.replace("Bees", '"Bees'),
    "line 3: the answer 'C' is none of the 2 choices": answered("A", "C"),
    "line 3: the answer is empty": answered("A", ""),
    "line 5: the question is empty": CLEAN.replace("Ice, ", "Ice,\n\n").replace("Bees make", ""),
    "line 3: a choice before the last is empty": CLEAN.replace("silk,honey,,", "silk,,honey,"),
    "line 3: two choices are the same": CLEAN.replace("silk", "honey"),
    "line 3: the answer '2' counts from 1, and an earlier one does not": answered(0, 2),
    "line 3: the answer '2', read as text, is none": "question,A,B,answer\n2+2,4,5,4\n3+3,6,7,2\n",
    "line 2: not valid JSON": '{"question": "q", "choices": ["a", "b"], "answer": 0}\n{"question": \n',
    "line 1: not valid JSON .it is nested": '{"question": ' + "[" * 100_000,
    "line 2: not a JSON object": '{"question": "q", "choices": ["a", "b"], "answer": 0}\n[]',
    "line 1: the choices are not a list": lines({"question": "q", "choices": "ab", "answer": 0}),
    "line 1: the text holds half": lines({"question": "\ud83d", "choices": ["a", "b"], "answer": 0}),
    'is not UTF-8 .line 2.*"CSV UTF-8"': CLEAN.replace("wet", "thé").encode("cp1252"),
    "as UTF-16 does": CLEAN.encode("utf-16-le"),
}


@pytest.mark.parametrize("cause", FAULTS)
def test_a_fault_is_named_with_its_line(read, cause):
    with pytest.raises(TokenseamError, match=f"set.csv,? .*{cause}") as raised:
        read(FAULTS[cause])
    assert "\n" not in str(raised.value)


@pytest.mark.parametrize(
    ("row", "readings"),
    [
        ("1+1,2,3,4,2", {"text": 0, "from-1": 1, "from-0": 2}),
        ("Vitamin?,C,A,D,A", {"text": 1, "letter": 0}),
        ("Bees make,silk,honey,milk,1", {"from-1": 0, "from-0": 1}),
    ],
)
def test_an_answer_with_two_meanings_is_never_guessed(read, row, readings):
    text = f"question,A,B,C,answer\n{row}\n"
    with pytest.raises(TokenseamError, match=f"line 2: .* may mean .* --answers-as {' or '.join(readings)}$"):
        read(text)
    assert {reading: read(text, reading)[0][2] for reading in readings} == readings


def test_the_other_rows_or_the_header_settle_a_doubt(read):
    assert [each[2] for each in read("question,A,B,C,answer\n1+1,2,3,4,2\n4+4,7,8,9,8\n")] == [0, 1]
    assert read("question,choice 1,choice 2,answer\nBees make,honey,silk,1\n")[0][2] == 0


def test_a_cell_may_be_longer_than_pythons_usual_limit(read):
    assert read(CLEAN.replace("Bees make", "b" * 132_000))[1] == ("b" * 132_000, ["silk", "honey"], 1)


def test_json_numbers_stay_as_written(read):
    assert read('{"question": "Half?", "choices": [0.50, 7, true], "answer": 0.50}') == [
        ("Half?", ["0.50", "7", "true"], 0)
    ]


def test_columns_that_are_not_read_are_named(read, caplog):
    read("id,question,A,B,C (new),answer\n1,q,a,b,c,A\n")
    assert "not read: id, C (new)" in caplog.text


def test_a_workbook_or_a_huge_file_is_refused_unread(read, monkeypatch):
    with pytest.raises(TokenseamError, match="save its sheet as CSV"):
        read(b"PK", name="set.XLSX")
    monkeypatch.setattr("tokenseam.evaluation.suites.question_file.MAX_BYTES", 10)
    with pytest.raises(TokenseamError, match="is larger than"):
        read(CLEAN)
