"""Text files in the encodings and line ends that people save them with."""

import json
import re
import unicodedata
from contextlib import suppress
from pathlib import Path

from conceptlens.core.errors import ConceptLensError
from conceptlens.core.files import PathLike
from conceptlens.readers.paths import existing_file, refuse_other_format

MAX_TEXT_BYTES = 1_000_000_000

# Almost any bytes decode as cp1252, but these do not occur in Western European text.
_NOT_CP1252 = re.compile(
    rb"""(?=[\x80-\xff])(?:
        [\x80-\xff]{5} | [\xc0-\xff]{4}                          # a word in another alphabet
      | (?<=[a-z]) (?:[\x83\x87-\x8a\x8e\x9f] | [\x82\x84][a-z])   # Mac and DOS accents
      | [\xc2\xc3][\x80-\xbf] | \xe2[\x80-\x82][\x80-\xbf]       # UTF-8, in a mixed file
    )""",
    re.VERBOSE,
)


def read_text(path: PathLike) -> str:
    """A UTF-8, UTF-16, UTF-32 or cp1252 file, with ``\\n`` line ends and composed accents."""
    file = existing_file(path, "file", max_bytes=MAX_TEXT_BYTES)
    text = _decode(file.read_bytes(), file)
    if text.startswith(("%PDF-", "{\\rtf")):
        raise ConceptLensError(f"{file} is not plain text. Save it as UTF-8 text.")
    if (position := text.find("\0")) >= 0:
        refuse_other_format(file)
        line = text.count("\n", 0, position) + 1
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
    sentences = [sentence for line in text.split("\n") if (sentence := line.strip())]
    if not sentences:
        raise ConceptLensError(f"{path} contains no sentences. Write one on each line.")
    return sentences


def normalised(text: str) -> str:
    """With ``\\n`` line ends, composed accents, and none of the marks that joined files keep."""
    text = text.replace("\ufeff", "").replace("\r\n", "\n").replace("\r", "\n")
    return unicodedata.normalize("NFC", text)


def _decode(content: bytes, file: Path) -> str:
    # This tells Unicode's forms apart by the first four bytes, and has nothing to do with JSON.
    # Detectors such as charset_normalizer take short UTF-8 and cp1252 files for UTF-16.
    encoding = json.detect_encoding(content)
    try:
        return content.decode(encoding)
    except UnicodeDecodeError as error:
        if encoding == "utf-8" and not _NOT_CP1252.search(content):
            with suppress(UnicodeDecodeError):
                return content.decode("cp1252")
        refuse_other_format(file)
        line = content.count(b"\n", 0, error.start) + 1
        raise ConceptLensError(
            f"Line {line:,} of {file} is not plain text in UTF-8, UTF-16 or cp1252, or the file "
            "mixes encodings. Save it as UTF-8."
        ) from error
