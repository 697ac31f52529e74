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
# A table has too few letters to tell code pages apart. Offered more, chardet reads café as Russian.
_ENCODINGS = ("utf-8", "utf-8-sig", *_UTF16, "utf-32", "cp1252")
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

    choices, default = (_ENCODINGS, "cp1252") if key == "auto" else (_UTF16, "utf-16-le")
    found = chardet.detect(
        _sample(scan),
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
                return bytes(re.findall(rb"[\x80-\xff].*\n?", piece + file.read(4))[0])
    return b""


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
