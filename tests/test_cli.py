"""The `pelton` command and its demo."""

import codecs
import gzip
import io
import os
import random
import re
import signal
import subprocess
import sys
import unicodedata

import pytest

import pelton as pt
from pelton._cli import main
from pelton._demo import text
from pelton._terminal.progress import Progress

PROSE = "Über den Fluß — “déjà vu”, said the miller.\n\n\tThe wheel turns.\n" * 30
COMMAND = [sys.executable, "-m", "pelton"]


@pytest.fixture
def path(tmp_path):
    return tmp_path / "text.txt"


def losses(output):
    return map(float, re.search(r"Held-out loss: (\S+) before, (\S+) after", output).groups())


def test_the_demo_learns_a_file(path, capsys):
    path.write_text(PROSE * 5, encoding="utf-8")
    # The limit on passes ends it long before the clock does.
    assert main(["demo", str(path), "--seconds", "100000", "--seed", "3"]) == 0
    output = capsys.readouterr().out
    before, after = losses(output)
    assert before > 3 and after < 0.3
    assert "said the miller." in output.partition("Sample:")[2]
    assert "\r" not in output and output.count("chars/s") == 5


def test_the_demo_needs_no_file_and_no_unicode_terminal():
    environment = os.environ | {"PYTHONIOENCODING": "ascii"}
    result = subprocess.run([*COMMAND, "demo", "--seconds", "0.01"], capture_output=True, env=environment)
    assert (result.returncode, result.stderr) == (0, b"")
    assert b"Python's language reference" in result.stdout
    # A model that has barely trained writes all of its alphabet, of which a tenth is not ASCII.
    assert result.stdout.partition(b"Sample:")[2].count(b"?") > 10


@pytest.mark.skipif(os.name != "posix", reason="sends SIGINT")
def test_an_interrupt_ends_the_training_and_shows_the_result(path, capsys, monkeypatch):
    path.write_text(PROSE, encoding="utf-8")
    monkeypatch.setattr(Progress, "show", lambda *_: signal.raise_signal(signal.SIGINT))
    assert main(["demo", str(path)]) == 130
    assert "Sample:" in capsys.readouterr().out


def test_a_closed_pipe_ends_the_command_quietly():
    reader, writer = os.pipe()
    os.close(reader)
    result = subprocess.run([*COMMAND, "demo"], stdout=writer, stderr=subprocess.PIPE)
    os.close(writer)
    assert (result.returncode, result.stderr) == (141, b"")


def test_on_a_terminal_the_bar_is_redrawn_within_one_line(monkeypatch):
    class Terminal(io.StringIO):
        def isatty(self):
            return True

    monkeypatch.setenv("COLUMNS", "45")
    monkeypatch.setattr(sys, "stdout", terminal := Terminal())
    with Progress() as progress:
        progress.show(0.5, "half")
        progress.show(1, "finished at last")
    assert terminal.getvalue() == f"\r 50% [{'#' * 15}{'.' * 15}] half  \r100% [{'#' * 30}] finish\n"


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "No such file"),
        (b"", "is empty"),
        (codecs.BOM_UTF8 + b" \r\n" * 1000, "is empty"),
        (b"Too short.", "has only 10 characters"),
        (random.Random(0).randbytes(5000), "not plain text"),
        (gzip.compress(PROSE.encode(), mtime=0), "not plain text"),
        (bytes(5000), "not plain text"),
    ],
    ids=["missing", "empty", "blank", "tiny", "random", "gzip", "zeros"],
)
def test_an_unusable_file_gets_one_line(content, message, path, capsys):
    if content is not None:
        path.write_bytes(content)
    assert main(["demo", str(path)]) == 1
    assert re.fullmatch(f"pelton demo: {re.escape(str(path))}.*{message}.*\n", capsys.readouterr().err)


@pytest.mark.parametrize(
    "arguments", [[], ["dance"], ["demo", "--seconds", "0"], ["demo", "--seconds", "nan"], ["demo", "--seed", "-1"]]
)
def test_bad_arguments_get_the_usage(arguments, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(arguments)
    assert capsys.readouterr().err.startswith("usage: pelton")


def test_version(capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["--version"])
    assert capsys.readouterr().out == f"pelton {pt.__version__}\n"


@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r", "\r\r\n"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"])
def test_encodings_and_line_ends_read_alike(encoding, line_end, path):
    path.write_bytes(PROSE.replace("\n", line_end).encode(encoding))
    characters, source = text.read(str(path))
    assert characters == PROSE
    assert ("Windows-1252" in source) == (encoding == "cp1252")


def test_ascii_gets_no_note_about_its_encoding(path):
    path.write_bytes(b"The wheel turns.\n" * 100)
    assert text.read(str(path)) == ("The wheel turns.\n" * 100, str(path))


def test_damage_and_control_codes_do_not_spoil_a_file(path):
    path.write_bytes(b"\xff\x1b[31m" + unicodedata.normalize("NFD", PROSE).encode() + b"\0\x1a")
    assert text.read(str(path)).characters == "\N{REPLACEMENT CHARACTER}" + PROSE


def test_only_the_beginning_of_a_huge_file_is_read(path):
    path.write_bytes("水".encode() * (text.MAX_BYTES // 3 + 1))
    os.truncate(path, 10**9)
    characters, source = text.read(str(path))
    assert (len(characters), characters[-1]) == (text.MAX_BYTES // 3, "水")
    assert source.startswith("the first 16 MB")


def test_the_rarest_of_too_many_characters_share_a_token():
    common = "".join(chr(0x4E00 + number) for number in range(text.MAX_ALPHABET))
    alphabet, tokens = text.tokenize("ab" + common * 2)
    assert "".join(alphabet[token] for token in tokens) == "\N{REPLACEMENT CHARACTER}" * 2 + common * 2
