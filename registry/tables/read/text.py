"""Reads a text file as chunks of whole lines, in UTF-8 and with LF, however it was saved."""

import codecs
import io
import re
from collections.abc import Generator

from tpuexp import ConfigError, UserError

from .scan import FileScan, ReadNotice
from .streams import open_bytes

CHUNK_LENGTH = 4 << 20
MAX_LINE_LENGTH = 256 << 20
_UTF16 = ("utf-16-le", "utf-16-be", "utf-16")
_ENCODINGS = ("utf-8", "utf-8-sig", *_UTF16, "utf-32", "cp1252")
_OTHER_SCRIPTS = (
    *("cp1251", "koi8-r", "cp866", "cp1253", "cp1255", "cp1256", "cp874"),
    *("cp932", "euc_jis_2004", "gb18030", "big5hkscs", "cp949"),
)
_OTHER_LATIN = ("cp1250", "cp1254", "cp1257")
# What their letters look like in Windows-1252: a sign or a rare letter in the middle of a word.
_ODD_IN_WORD = re.compile(r"[£¥¯ÐÝÞ][a-z]|[A-Za-z][³¹¾¿ìòðýþŸ][a-zà-ÿ]".encode("cp1252"))
# Whole words of bytes beyond ASCII, or Japanese katakana. Western text has them only as accents.
_OTHER_WORD = re.compile(
    rb"(?:[\x81-\x83][\x40-\xfc]){2,}|[\x80-\xff]{4,}|(?<![A-Za-z\x80-\xff])[\x80-\xff]{2,3}(?![A-Za-z])"
)
_WESTERN = set("àáâãäåæçèéêëíîïñóôõöøùúûüßÀÁÄÅÆÇÈÉÍÑÓÖØÚÜ€\xa0".encode("cp1252"))
_SAMPLE_BYTES = 1 << 16
_INVALID = "\ud800"  # no text holds it, so it can mark the place of bytes that are not text

codecs.register_error("tpuexp.mark", lambda error: (_INVALID, error.end))


def detect_encoding(scan: FileScan) -> str:
    """Return the encoding that the config names, or else the one that chardet finds."""
    key = scan.options.encoding
    if key != "auto":
        try:
            "".encode(key)
        except LookupError:
            known = ("utf-8", "utf-16", "cp1250", "cp1251", "cp1252", "latin-1", "shift_jis", "gbk")
            raise ConfigError.unknown("encoding", key, known, key="problem.encoding") from None
        if codecs.lookup(key).name != "utf-16":  # whose byte order is still to be found
            return key
    import chardet  # it is slow to import

    choices: tuple[str, ...]
    choices, default = (_ENCODINGS, "cp1252") if key == "auto" else (_UTF16, "utf-16-le")
    sample = _sample(scan)
    # A table has few letters. Offered Cyrillic for every file, chardet reads café as Russian.
    if key == "auto" and scan.options.data_rules >= 2:
        if _is_other_script(sample):
            choices += _OTHER_SCRIPTS
        elif _ODD_IN_WORD.search(sample):
            choices += (*_OTHER_LATIN, "big5hkscs")
    found = chardet.detect(
        sample,
        include_encodings=choices,
        no_match_encoding=default,
        empty_input_encoding=choices[0],
    )
    encoding = found["encoding"] or default  # None is for binary data, which reading reports
    if not encoding.lower().startswith("utf"):
        scan.note(ReadNotice.ENCODING)
    return encoding


def _sample(scan: FileScan) -> bytes:
    """Return the first bytes that are not plain ASCII. They may be in the file's last row."""
    with open_bytes(FileScan(scan.path, scan.name, cancelled=scan.cancelled)) as file:
        while piece := file.read(1 << 16):
            if b"\0" in piece:  # UTF-16 or UTF-32, whose characters span several bytes
                return piece
            if not piece.isascii():
                piece += file.read(4)
                if scan.options.data_rules == 1:
                    return bytes(re.findall(rb"[\x80-\xff].*\n?", piece)[0])
                return _distinct_cells(piece + file.read(_SAMPLE_BYTES))
    return b""


def _distinct_cells(content: bytes) -> bytes:
    """Return each cell beyond ASCII once: chardet doubts a script whose few letters repeat."""
    cells = re.sub(rb'[,;\t\r"]', b"\n", content).splitlines(keepends=True)
    cells = [cell for cell in dict.fromkeys(cells) if not cell.isascii()]
    valid = [cell for cell in cells if cell.decode(errors="ignore").encode() == cell]
    # A stray line in another encoding must be reported, and not make UTF-8 pass for a code page.
    is_utf_8 = valid[:1] == cells[:1] and 2 * len(valid) >= len(cells)
    return b"".join(valid if is_utf_8 else cells)


def _is_other_script(sample: bytes) -> bool:
    """Tell whether the bytes beyond ASCII make up whole words, which are not Western ones."""
    words = b"".join(_OTHER_WORD.findall(sample))
    if words and "\ufffd" in sample.decode("cp1252", "replace"):
        return True
    is_unusual = len(set(words)) > 2 and not set(words) <= _WESTERN
    return is_unusual and 2 * len(words) > len(re.findall(rb"[\x80-\xff]", sample))


def text_chunks(
    scan: FileScan, encoding: str, length: int = 0
) -> Generator[tuple[int, bytes], None, None]:
    """Yield each chunk with the number of its first line. Every line ends in LF."""
    line = 1
    with open_bytes(scan) as content, io.TextIOWrapper(content, encoding, "tpuexp.mark") as file:
        while text := file.read(length or CHUNK_LENGTH):
            rest_of_line = file.readline(MAX_LINE_LENGTH)
            if len(rest_of_line) == MAX_LINE_LENGTH:
                raise UserError(
                    f"{scan.name} has a line of over {MAX_LINE_LENGTH >> 20} MB, the limit.",
                    "A table has one row on each line; save a long JSON array as JSON Lines.",
                )
            text = (text + rest_of_line).rstrip("\x1a")  # DOS's end-of-file mark
            if line == 1:
                text = text.removeprefix("\ufeff")
            _check_is_text(text, line, scan.name, encoding)
            if text:
                yield line, (text if text.endswith("\n") else f"{text}\n").encode()
            line += text.count("\n")


def _check_is_text(text: str, line: int, name: str, encoding: str) -> None:
    if (at := text.find("\0")) >= 0:
        line += text.count("\n", 0, at)
        raise UserError(
            f"{name} is not a table, or is damaged: line {line} holds binary data.",
            "A table is CSV or other delimited text, Parquet, Arrow, JSON Lines or xlsx.",
            "If it is text, name its encoding, such as problem.encoding=utf-16.",
        )
    if (at := text.find(_INVALID)) >= 0:
        line += text.count("\n", 0, at)
        raise UserError(
            f"Line {line} of {name} is not {encoding} text, or is cut short.",
            "Name the file's encoding, such as problem.encoding=shift_jis, or save it as UTF-8.",
        )
