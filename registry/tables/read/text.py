"""A text file as chunks of whole lines, in UTF-8 and with LF, whatever it was saved in."""

import codecs
from collections.abc import Generator, Iterator
from typing import IO

from tpuexp import ConfigError, UserError

from .scan import FileScan, ReadNotice
from .streams import open_bytes

CHUNK_BYTES = 4 << 20
MAX_LINE_BYTES = 256 << 20
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",  # before UTF-16's, which it starts with
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}


def detect_encoding(start: bytes, key: str) -> str:
    """The codec for a file that starts so. `auto` is UTF-8, else Windows-1252, line by line."""
    if key != "auto":
        try:
            "".encode(key)
        except LookupError:
            known = ("utf-8", "utf-16", "cp1250", "cp1251", "cp1252", "latin-1", "shift_jis", "gbk")
            raise ConfigError.unknown("encoding", key, known, key="problem.encoding") from None
        if codecs.lookup(key).name != "utf-16":  # whose byte order is still to be found
            return key
    if marked := next((name for mark, name in _MARKS.items() if start.startswith(mark)), None):
        return marked
    even, odd = start[0::2].count(0), start[1::2].count(0)
    if key != "auto" or max(even, odd) > 4 * min(even, odd) + len(start) // 50 + 1:
        return "utf-16-be" if even > odd else "utf-16-le"
    return "auto"


def text_chunks(
    scan: FileScan, encoding: str, size: int = 0
) -> Generator[tuple[int, bytes], None, None]:
    """Each chunk with the number of its first line. Every line ends in LF."""
    line = 1
    with open_bytes(scan) as file:
        pieces = _pieces(file, size or CHUNK_BYTES)
        if encoding != "auto":
            pieces = _transcoded(pieces, encoding, scan)
        for chunk in _whole_lines(pieces, scan):
            if line == 1:
                chunk = chunk.removeprefix(codecs.BOM_UTF8)
            if b"\0" in chunk:
                raise _not_text(scan, line + chunk.count(b"\n", 0, chunk.index(b"\0")))
            yield line, chunk if _is_utf8(chunk) else _from_windows(chunk, line, scan)
            line += chunk.count(b"\n")


def _pieces(file: IO[bytes], size: int) -> Iterator[bytes]:
    while piece := file.read(size):
        yield piece


def _transcoded(pieces: Iterator[bytes], encoding: str, scan: FileScan) -> Iterator[bytes]:
    decoder = codecs.getincrementaldecoder(encoding)()
    line = 1
    try:
        for piece in pieces:
            text = decoder.decode(piece)
            line += text.count("\n")
            yield text.encode()
        yield decoder.decode(b"", final=True).encode()
    except UnicodeError as error:
        if isinstance(error, UnicodeDecodeError):
            line += error.object[: error.start].decode(encoding, "replace").count("\n")
        raise UserError(
            f"Line {line} of {scan.name} is not {encoding} text, or is cut short.",
            "Name the file's encoding with problem.encoding=, or save it as UTF-8.",
        ) from error


def _whole_lines(pieces: Iterator[bytes], scan: FileScan) -> Iterator[bytes]:
    held: list[bytes] = []
    for piece in pieces:
        scan.check_cancelled()
        # A last CR may be half of a CRLF.
        if end := piece.rfind(b"\n") + 1 or piece.rfind(b"\r", 0, -1) + 1:
            yield _with_lf(b"".join([*held, piece[:end]]))
            held = []
        held.append(piece[end:])
        if sum(map(len, held)) > MAX_LINE_BYTES:
            raise UserError(
                f"{scan.name} has a line of over {MAX_LINE_BYTES >> 20} MB, which is the limit.",
                "A table has one row on each line; save a long JSON array as JSON Lines.",
            )
    if rest := b"".join(held).rstrip(b"\x1a"):  # DOS's end-of-file mark
        yield _with_lf(rest + b"\n")


def _with_lf(chunk: bytes) -> bytes:
    return chunk.replace(b"\r\n", b"\n").replace(b"\r", b"\n") if b"\r" in chunk else chunk


def _is_utf8(content: bytes) -> bool:
    try:
        return content.isascii() or bool(content.decode())
    except UnicodeDecodeError:
        return False


def _from_windows(chunk: bytes, first: int, scan: FileScan) -> bytes:
    """Line by line, since a file that two programs appended to has lines of each kind."""
    lines = chunk.split(b"\n")
    for index, line in enumerate(lines):
        if not _is_utf8(line):
            scan.note(ReadNotice.ENCODING, first + index)
            try:
                lines[index] = line.decode("cp1252").encode()
            except UnicodeDecodeError as error:
                raise UserError(
                    f"Line {first + index} of {scan.name} is neither UTF-8 nor Windows-1252 text.",
                    "Name its encoding, such as problem.encoding=shift_jis, or save it as UTF-8.",
                ) from error
    return b"\n".join(lines)


def _not_text(scan: FileScan, line: int) -> UserError:
    return UserError(
        f"{scan.name} is not a table, or is damaged: line {line} holds binary data.",
        "A table is CSV or other delimited text, Parquet, JSON Lines or xlsx.",
        "If it is text, name its encoding, such as problem.encoding=utf-16.",
    )
