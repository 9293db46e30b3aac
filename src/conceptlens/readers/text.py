"""Text files in the encodings and line ends that people save them with."""

import re
import unicodedata
from pathlib import Path

import chardet

from conceptlens.core.errors import ConceptLensError
from conceptlens.core.files import PathLike
from conceptlens.core.notes import note_assumption
from conceptlens.readers.paths import existing_file, refuse_other_format

# A file is held in memory several times over while it is decoded and parsed.
MAX_TEXT_BYTES = 1_000_000_000

# With other code pages to choose from, chardet takes a table of numbers with one accent for Thai.
_ENCODINGS = (
    "ascii",
    "utf-8",
    "utf-8-sig",
    "utf-16",
    "utf-16-le",
    "utf-16-be",
    "utf-32",
    "utf-32-le",
    "utf-32-be",
    "cp1252",
)
# Any bytes decode as cp1252. But its accents stand among plain letters, whereas in the code page of
# another script whole words lie beyond ASCII.
_OTHER_SCRIPT = re.compile(rb"[\xa1-\xff]{4}")


def read_text(path: PathLike) -> str:
    """A UTF-8, UTF-16, UTF-32 or cp1252 file, with ``\\n`` line ends and composed accents."""
    file = existing_file(path, "file", max_bytes=MAX_TEXT_BYTES)
    text = _decode(file.read_bytes(), file)
    if text.startswith(("%PDF-", "{\\rtf")):
        raise ConceptLensError(f"{file} is not plain text. Save it as UTF-8 text.")
    if "\0" in text:
        refuse_other_format(file)
        line = text.count("\n", 0, text.index("\0")) + 1
        raise ConceptLensError(
            f"{file} is not plain text: line {line:,} contains a NUL character. Save it as UTF-8 "
            "text."
        )
    # DOS tools end a file with Ctrl-Z.
    return normalised(text.removesuffix("\x1a"))


def read_sentences(path: PathLike) -> list[str]:
    """One sentence for each line that is not blank, without the spaces around it."""
    refuse_other_format(Path(path))
    # Word processors add no-break spaces, which many tokenizers would turn into tokens.
    text = read_text(path).replace("\u00a0", " ").replace("\u202f", " ")
    sentences = [line.strip() for line in text.split("\n") if line.strip()]
    if not sentences:
        raise ConceptLensError(f"{path} contains no sentences. Write one on each line.")
    return sentences


def normalised(text: str) -> str:
    """With ``\\n`` line ends, composed accents, and none of the marks that joined files keep."""
    text = text.replace("\ufeff", "").replace("\r\n", "\n").replace("\r", "\n")
    return unicodedata.normalize("NFC", text)


def _decode(content: bytes, file: Path) -> str:
    encoding = chardet.detect(
        content,
        include_encodings=_ENCODINGS,
        max_bytes=len(content),  # The first letter beyond ASCII may come anywhere.
        no_match_encoding=None,
        compat_names=False,
    )["encoding"]
    if encoding is None or (encoding == "cp1252" and _OTHER_SCRIPT.search(content)):
        raise _not_text(file)
    try:
        text = content.decode(encoding)
    except UnicodeDecodeError as error:
        raise _not_text(file) from error
    if encoding == "cp1252":
        note_assumption(
            "A file that is not Unicode was read as Western European text (cp1252). If it is in "
            "another encoding, or mixes several, save it as UTF-8."
        )
    return text


def _not_text(file: Path) -> ConceptLensError:
    refuse_other_format(file)
    return ConceptLensError(
        f"{file} is not plain text in UTF-8, UTF-16 or cp1252, or it is cut short or mixes "
        "encodings. Save it as UTF-8."
    )
