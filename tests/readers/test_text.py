import contextlib
import unicodedata

import pytest
from hypothesis import given
from hypothesis import strategies as st

from conceptlens.core.errors import ConceptLensError
from conceptlens.readers import text
from conceptlens.readers.text import read_sentences, read_text

sentence = st.text(st.characters(categories=("L", "N", "P", "So"), include_characters=" "))


@given(
    st.lists(sentence.map(lambda words: f"a text with {words} in it"), min_size=1, max_size=5),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"]),
    st.sampled_from(["\n", "\r\n", "\r", "\n\n", " \r\n\t\r\n"]),
)
def test_sentences_survive_any_encoding_and_line_end(tmp_path_factory, lines, encoding, end):
    file = tmp_path_factory.getbasetemp() / "sentences.txt"
    file.write_bytes(end.join(lines).encode(encoding))
    assert read_sentences(file) == [unicodedata.normalize("NFC", line) for line in lines]


@given(
    st.binary(max_size=30)
    | st.builds(
        lambda encoding, end: "é 👩 שלום\r\nok".encode(encoding)[:end],
        st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-32"]),
        st.integers(0, 60),
    )
)
def test_any_bytes_give_sentences_or_a_clear_error(tmp_path_factory, content):
    file = tmp_path_factory.getbasetemp() / "bytes.txt"
    file.write_bytes(content)
    with contextlib.suppress(ConceptLensError):
        assert all(line.strip() and "\0" not in line for line in read_sentences(file))


@pytest.mark.parametrize(
    "written",
    ["it’s a “naïve” café – 5 €\ngrößer", "été à l'hôtel", "¿Qué? ¡Sí!", "hyvää päivää", "où"],
)
def test_cp1252(tmp_path, written):
    (tmp_path / "a.txt").write_bytes(written.encode("cp1252"))
    with pytest.warns(UserWarning, match="read as Western European.*save it as UTF-8"):
        assert read_text(tmp_path / "a.txt") == written


@pytest.mark.parametrize(
    ("written", "encoding"),
    [
        ("name,city\nIvan,Москва", "cp1251"),
        ("καλημέρα", "cp1253"),
        ("这部电影很好看", "gb18030"),
        ("이 영화는 좋다", "cp949"),
    ],
)
def test_the_code_page_of_another_script_is_refused(tmp_path, written, encoding):
    (tmp_path / "a.txt").write_bytes(written.encode(encoding))
    with pytest.raises(ConceptLensError, match="Save it as UTF-8"):
        read_text(tmp_path / "a.txt")


@pytest.mark.filterwarnings("ignore:.*cp1252")
@pytest.mark.parametrize("encoding", ["utf-8", "cp1252"])
def test_the_only_accent_may_follow_a_long_table_of_numbers(tmp_path, encoding):
    written = "384,0.568\n" * 30_000 + "größe,25 °C\n"
    (tmp_path / "a.txt").write_bytes(written.encode(encoding))
    assert read_text(tmp_path / "a.txt") == written


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("written", ["not bad", "un café"])
def test_unicode_is_read_without_a_note(tmp_path, written):
    (tmp_path / "a.txt").write_bytes(written.encode())
    assert read_text(tmp_path / "a.txt") == written


@pytest.mark.filterwarnings("ignore:.*cp1252")
@pytest.mark.parametrize("encoding", ["utf-8", "cp1252", "utf-16"])
@pytest.mark.parametrize("written", ["£5", "café", "¿Qué? ¡Sí!"])
def test_very_short_files(tmp_path, written, encoding):
    (tmp_path / "a.txt").write_bytes(written.encode(encoding))
    assert read_text(tmp_path / "a.txt") == written


def test_accents_are_composed(tmp_path):
    (tmp_path / "a.txt").write_text("cafe\u0301", encoding="utf-8")
    assert read_sentences(tmp_path / "a.txt") == ["caf\u00e9"]


def test_no_break_spaces_become_spaces(tmp_path):
    (tmp_path / "a.txt").write_text("not\u00a0bad", encoding="utf-8")
    assert read_sentences(tmp_path / "a.txt") == ["not bad"]


def test_only_line_ends_split_and_repeats_stay(tmp_path):
    lines = ["one\u2028line", "👩\u200d🔬 שלום", "فيلم جيد", "very very good", "again", "again"]
    (tmp_path / "a.txt").write_text("\n".join(lines), encoding="utf-8")
    assert read_sentences(tmp_path / "a.txt") == lines


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "is empty"),
        (b" \n\n", "no sentences"),
        ("この映画はとても面白かった".encode("shift_jis"), "not plain text.*UTF-8"),
        ("un café noir".encode("utf-16")[:-1], "cut short"),
        (b"ok\nnot\0ok" + b" and so on" * 20, "line 2 contains a NUL"),
        (b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR\0\0\0\x10", "not plain text"),
    ],
)
def test_doubtful_files_are_refused(tmp_path, content, message):
    (tmp_path / "a.txt").write_bytes(content)
    with pytest.raises(ConceptLensError, match=message):
        read_sentences(tmp_path / "a.txt")


def test_wrong_paths_and_large_files_are_named(tmp_path, monkeypatch):
    (tmp_path / "praise.txt").write_text("very good")
    with pytest.raises(ConceptLensError, match=r"Did you mean 'praise\.txt'"):
        read_text(tmp_path / "prase.txt")
    with pytest.raises(ConceptLensError, match="is a folder"):
        read_text(tmp_path)
    monkeypatch.setattr(text, "MAX_TEXT_BYTES", 4)
    with pytest.raises(ConceptLensError, match="above the limit"):
        read_text(tmp_path / "praise.txt")
