"""Reading the user's text, and cutting samples from it."""

import codecs

import pytest

from turboquant_c.measure.text import default_text, read_text

CLEAN = "Naïve café, 東京 🙂\n\nThe second paragraph.\n"


@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"], ids=repr)
@pytest.mark.parametrize(
    ("mark", "encoding"),
    [
        (b"", "utf-8"),
        (codecs.BOM_UTF8, "utf-8"),
        (codecs.BOM_UTF16_LE, "utf-16-le"),
        (codecs.BOM_UTF16_BE, "utf-16-be"),
        (b"", "utf-16-le"),
        (b"", "utf-16-be"),
        (codecs.BOM_UTF32_LE, "utf-32-le"),
    ],
)
def test_reads_like_a_clean_file(tmp_path, mark, encoding, line_end):
    path = tmp_path / "text.txt"
    path.write_bytes(mark + CLEAN.replace("\n", line_end).encode(encoding))
    assert read_text(path) == CLEAN


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "utf-16-le", "utf-16-be"])
@pytest.mark.parametrize("line", ["Привет, друзья!", "東京は首都です。", "\x1b[1m| 1 ± 2 |"])
def test_any_script_is_read(tmp_path, line, encoding):
    path = tmp_path / "text.txt"
    path.write_bytes((f"{line}\n" * 50).encode(encoding))
    assert read_text(path) == f"{line}\n" * 50


@pytest.mark.parametrize("encoding", ["cp1251", "shift_jis"])
def test_legacy_bytes_are_not_taken_for_utf16(tmp_path, encoding):
    path = tmp_path / "text.txt"
    path.write_bytes(("Привет, друзья!\n" * 50).encode(encoding))
    with pytest.raises(ValueError, match="--encoding"):
        read_text(path)


def test_legacy_encoding_is_not_guessed(tmp_path):
    path = tmp_path / "text.txt"
    path.write_bytes("café au lait".encode("cp1252"))
    with pytest.raises(ValueError, match=r"byte 3.*--encoding"):
        read_text(path)
    assert read_text(path, "cp1252") == "café au lait"


@pytest.mark.parametrize(
    "content", [b"one stray \0" + b" in plain text." * 21, b"PK\3\4" + bytes(range(256))]
)
def test_binary_file_is_refused(tmp_path, content):
    path = tmp_path / "text.txt"
    path.write_bytes(content)
    with pytest.raises(ValueError, match=r"text\.txt is not"):
        read_text(path)


def test_default_text_is_long_and_does_not_repeat_itself():
    paragraphs = default_text().split("\n\n")
    assert len(set(paragraphs)) == len(paragraphs)
    assert len(default_text().split()) > 4 * 4096
