"""The CSV files from which `pelton finetune` trains a classifier."""

import csv
import io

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
        ("text,label\r\ntrès élégant,pos\r\n".encode() + b"it\x92s,neg\r\n", "line 3 is not in UTF-8"),
        (b"text,label\rit\x92s,neg\r" + "“очень”,pos\r".encode(), "line 2 is not in UTF-8"),
        ("text,label\ntea,pos\n".encode("utf-8-sig") + b"\xe9t\xe9,neg\n", "line 3 is not in UTF-8"),
        ("label,text\npos,thé\nneg,café".encode()[:-1], "line 3 is not in UTF-8"),
        ("label,text\npos,tea\nneg,cake".encode("utf-16")[:-1], "line 3 is not in UTF-16"),
    ],
)
def test_bytes_that_would_garble_or_lose_text_are_named_by_their_line(content, message, tmp_path):
    (tmp_path / "texts.csv").write_bytes(content)
    with pytest.raises(ValueError, match=message):
        read_text(tmp_path / "texts.csv")


def test_windows_1252_with_bytes_that_happen_to_be_utf_8(tmp_path):
    content = "text,label\n„Spaß“,pos\n«\xa0café\xa0»,neg\n"
    (tmp_path / "texts.csv").write_bytes(content.encode("cp1252"))
    assert read_text(tmp_path / "texts.csv") == content


def test_a_whole_number_is_one_label_with_or_without_decimals():
    examples = read_examples("text;label\na;1.0\nb;1\nc;0\nd;0,00\ne;10\nf;1.5\ng;2.0\n")
    assert [example.label for example in examples] == ["1", "1", "0", "0", "10", "1.5", "2.0"]


def test_quotes_in_texts_between_tabs_are_kept():
    texts = ['"Jaws" is great', '"cake', "bus", 'the "car"', '"never closed']
    content = "text\tlabel\n" + "".join(f"{text}\tpos\n" for text in texts)
    assert read_examples(content) == [(text, "pos", line) for line, text in enumerate(texts, 2)]


@pytest.mark.parametrize("columns", [("text", "label"), ("label", "text")])
@pytest.mark.parametrize("quoting", [csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
def test_texts_between_tabs_as_spreadsheets_quote_them(columns, quoting):
    texts = ['"Jaws" is great', "a\tb", "two\nlines", "if a:\n\tb", "ends\n"]
    writer = csv.DictWriter(file := io.StringIO(), columns, dialect="excel-tab", quoting=quoting)
    writer.writeheader()
    writer.writerows({"text": text, "label": "pos"} for text in texts)
    assert [row[:2] for row in read_examples(file.getvalue())] == [(" ".join(text.split()), "pos") for text in texts]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("a,b\n1,2\n", "no header with the columns"),
        ("text,label\nyes, please,food\n", "line 2 has more cells"),
        ('text,label\ntea,food\n"cake,food\nbus,travel\nthe "car",travel\n', "line 3 has a stray quote"),
        ('text\tlabel\n"so it begins\tpos\nb\tneg\nand ends"\tneg\n', "lines 2 to 4 may be several rows"),
        ('label\ttext\npos\t"so it begins\nneg\tand ends"\n', "lines 2 to 3 may be several rows"),
        ("text,label\na,1.1\nb,1.10\n", "'1.1' in line 2 and '1.10' in line 3 are the same number"),
        ("text,label\na,1\nb,1.00E+00\n", "in line 3 are the same number"),
        ("text,label\na,01\nb,1\n", "'1' in line 3 and '01' in line 2 are the same number"),
        ("text,label\ntea,food\ncake\n", "line 3 has no label"),
        ("text,label\ntea,food\nTea!,food\nbus,travel\ncar,travel\n", "these lack: 'food' in line 3"),
    ],
)
def test_a_csv_file_that_cannot_be_learned_from(content, message, tmp_path):
    (tmp_path / "texts.csv").write_text(content)
    with pytest.raises(ValueError, match=message):
        split(read_examples(read_text(tmp_path / "texts.csv")), holds_out=True)
