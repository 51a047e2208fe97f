"""The CSV files from which `pelton finetune` trains a classifier."""

import pytest

from pelton._finetune.decoding import read_text
from pelton._finetune.tables import read_examples, split


def test_no_text_is_on_both_sides_of_the_split():
    rows = [f"text {number}{mark},{number % 3}" for number in range(60) for mark in ("", "!")]
    training, held_out = split(read_examples("\n".join(["text,label", *rows])), holds_out=True)
    assert (len(training), len(held_out), len({example.label for example in held_out})) == (96, 24, 3)
    first, second = ({example.text.rstrip("!") for example in side} for side in (training, held_out))
    assert not first & second


def test_texts_that_differ_only_in_their_signs_are_all_learned():
    rows = [f"{word} {sign},{label}" for word in "abc" for sign, label in (("🙂", "glad"), ("🙁", "sad"))]
    assert len(split(read_examples("\n".join(["text,label", *rows])), holds_out=False)[0]) == 6


@pytest.mark.parametrize(
    "content",
    [
        'text,label\n"Café, bitte",Food\nlate train,travel\nmore tea,food \n'.encode(),
        "Tickets\r\n\r\nid; Label ;TEXT\r\n1;Food;Café, bitte\r\n;;\r\n2;travel;late train\r\n3;FOOD;more tea".encode(
            "cp1252"
        ),
        'text\tlabel\t\n"Café,\nbitte"\tFood\nlate train\ttravel\ntext\tlabel\t\nmore tea\tFood\n'.encode("utf-16"),
    ],
)
def test_csv_files_as_spreadsheets_save_them(content, tmp_path):
    (tmp_path / "texts.csv").write_bytes(content)
    expected = [("Café, bitte", "Food"), ("late train", "travel"), ("more tea", "Food")]
    assert [row[:2] for row in read_examples(read_text(tmp_path / "texts.csv"))] == expected


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("a,b\n1,2\n", "no header with the columns"),
        ("text,label\nyes, please,food\n", "line 2 has more cells"),
        ('text\tlabel\ntea\tfood\n"cake\tfood\nbus\ttravel\nthe "car"\ttravel\n', "line 3 has a stray quote"),
        ("text,label\ntea,food\ncake\n", "line 3 has no label"),
        ("text,label\ntea,food\nTea!,food\nbus,travel\ncar,travel\n", "these lack: 'food' in line 3"),
    ],
)
def test_a_csv_file_that_cannot_be_learned_from(content, message, tmp_path):
    (tmp_path / "texts.csv").write_text(content)
    with pytest.raises(ValueError, match=message):
        split(read_examples(read_text(tmp_path / "texts.csv")), holds_out=True)
