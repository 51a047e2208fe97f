"""The examples that need no download."""

import re
import runpy
from pathlib import Path
from types import SimpleNamespace

import pytest

EXAMPLES = Path(__file__).parents[1] / "examples"


def test_the_digits_network_reaches_97_percent(capsys):
    runpy.run_path(str(EXAMPLES / "digits_cnn.py"), run_name="__main__")
    assert float(re.search(r"held-out accuracy: (\S+)%", capsys.readouterr().out)[1]) >= 97


@pytest.fixture(scope="module")
def texts():
    return SimpleNamespace(**runpy.run_path(str(EXAMPLES / "labelled_texts.py")))


def test_docstrings_neither_name_their_label_nor_cross_the_split(texts):
    training, held_out = texts.split(texts.docstrings())
    assert len(training) > 1000 and {example.label for example in held_out} == set(texts.PACKAGES)
    assert not any(label in text.lower() for text, label in training + held_out)
    assert not {text.lower().strip(".") for text, _ in training} & {text.lower().strip(".") for text, _ in held_out}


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
def test_csv_files_as_spreadsheets_save_them(texts, content, tmp_path):
    (tmp_path / "texts.csv").write_bytes(content)
    expected = [("Café, bitte", "Food"), ("late train", "travel"), ("more tea", "Food")]
    assert texts.read_csv(tmp_path / "texts.csv", "text", "label") == expected


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("a,b\n1,2\n", "no header with the columns"),
        ("text,label\nyes, please,food\n", "line 2 has more cells"),
        ("text,label\ntea,food\ncake\n", "line 3 has no label"),
        ("text,label\ntea,food\nTea!,food\nbus,travel\ncar,travel\n", r"\['food'\] lack"),
    ],
)
def test_a_csv_file_that_cannot_be_learned_from(texts, content, message, tmp_path):
    (tmp_path / "texts.csv").write_text(content)
    with pytest.raises(ValueError, match=message):
        texts.split(texts.read_csv(tmp_path / "texts.csv", "text", "label"))
