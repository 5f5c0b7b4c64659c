"""Conversion of a text file to UTF-8 with LF line endings."""

import codecs
from dataclasses import dataclass

import polars as pl

from khop.errors import OptionError
from khop.io.table import quote_value

ENCODINGS = ["utf_8", "utf_32", "utf_16", "cp1252"]  # In order of preference.
REMEDY = "Save it as UTF-8, or pass its encoding with --encoding, such as cp1251 or shift_jis"
INVALID_UTF_8_MESSAGE = (
    "part of it is UTF-8, but line {line} is in another encoding or has a truncated character. "
    "Correct the file, or pass --encoding if all of it is in another encoding"
)
# Nearly any bytes are valid Windows-1252, so it is accepted only if these patterns are absent.
_CONTINUATION, _LETTER = "[\xa0-\xbf€‚ƒ„…†‡ˆ‰Š‹ŒŽ‘’“”•–—˜™š›œžŸ]", "[À-ÖØ-öø-ÿŠšŽžŒœŸ]"
MOJIBAKE_UTF_8 = rf"[Â-ÅÎ-Ñ]{_CONTINUATION}|[â-èê-ð][{_CONTINUATION}--\xa0…]{_CONTINUATION}"
TRUNCATED_UTF_8 = rf"(?:[a-z][Â-Å]|[\s,;][Â-ÅÎ-Ñ]|[â-ð][{_CONTINUATION}--…”’»]+)\z"
MOJIBAKE_WORD = (
    rf"{_LETTER}{{3}}|^{_LETTER}{{2}}$|\p{{Ll}}[{_LETTER}&&\p{{Lu}}]|[ƒ†‡ˆ‰‹˜¤¦¨¬¯¸].|‚[^ -~]"
    r"|\pL[³¹¿£¥¼¾±“”„‚•]\pL|£\p{Ll}{3}"
)
WORD = r"[A-Za-z]*[^\x00-\x7f\xa0][[^\x00-\x7f\xa0]A-Za-z]*"
MAX_MOJIBAKE_FRACTION = 0.25


def check_encoding(encoding: str | None) -> None:
    try:
        "".encode("utf-8" if encoding is None else encoding)
    except (LookupError, TypeError, ValueError):
        cause = f"--encoding {quote_value(encoding)} is not a text encoding."
        remedy = "Use a Python codec name, such as utf-8, cp1252, cp1251 or shift_jis."
        raise OptionError(f"{cause} {remedy}") from None


@dataclass
class FileDecoder:
    """Decodes one file, whole or in blocks of complete lines, with a single encoding.

    ASCII is the same in every candidate, so the first non-ASCII block determines the encoding.
    """

    fallback: str | None  # The value of --encoding. If None, the fallback is Windows-1252.
    encoding: str | None = None

    @property
    def assumes_windows_1252(self) -> bool:
        return self.encoding == "cp1252" and not self.fallback

    def decode(self, data: bytes, line_offset: int = 0) -> bytes:
        """Return `data` as UTF-8. `line_offset` is added to line numbers in error messages."""
        is_ascii = data.isascii()
        is_utf_8 = is_ascii and not self.fallback
        if not (is_ascii or self.encoding):
            self.encoding = self._detect_encoding(data)
            is_utf_8 = self.encoding == "utf_8"
        if not is_utf_8:
            data = self._decode_text(data, line_offset).encode()
        _check_no_nul(data)
        if b"\r" in data:
            data = data.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
        if codecs.BOM_UTF8[0] not in data:  # A single-byte search is much faster.
            return data
        # Concatenated files each start with a byte-order mark.
        return data.removeprefix(codecs.BOM_UTF8).replace(b"\n" + codecs.BOM_UTF8, b"\n")

    def _detect_encoding(self, data: bytes) -> str:
        from charset_normalizer import from_bytes

        matches = from_bytes(data, cp_isolation=ENCODINGS, threshold=99, preemptive_behaviour=False)
        names = {name for match in matches for name in match.could_be_from_charset}
        return next((name for name in ENCODINGS[:-1] if name in names), self.fallback or "cp1252")

    def _decode_text(self, data: bytes, line_offset: int) -> str:
        encoding = self.encoding or self.fallback or "ascii"
        if self.assumes_windows_1252:
            _check_windows_1252(data, line_offset)
        try:
            return data.decode(encoding)
        except UnicodeDecodeError as error:
            line = line_offset + data.count(b"\n", 0, error.start) + 1
            if encoding == "utf_8":
                raise ValueError(INVALID_UTF_8_MESSAGE.format(line=line)) from None
            expected = self.fallback or "UTF-8, UTF-16 or Windows-1252"
            raise ValueError(f"line {line} is not in {expected}. {REMEDY}") from None


def _check_no_nul(data: bytes) -> None:
    if b"\0" in data:
        cause = "it contains NUL bytes, so it is not plain text. Export it as CSV or Parquet."
        hint = "If it is UTF-16 without a byte-order mark, pass --encoding utf-16-le or utf-16-be"
        raise ValueError(f"{cause} {hint}")


def _check_windows_1252(data: bytes, line_offset: int) -> None:
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        cause = "it is UTF-16 with an invalid or truncated character. Export it again,"
        raise ValueError(f"{cause} or pass --encoding if it is in another encoding")
    _check_no_nul(data)
    text = pl.Series([data.decode("cp1252", "replace")])
    words = text.str.extract_all(WORD).item().unique()
    is_utf_8 = words.str.contains(MOJIBAKE_UTF_8)
    # In other multi-byte encodings a few byte sequences are valid UTF-8 by chance.
    is_truncated = text.str.tail(4).str.contains(TRUNCATED_UTF_8).item()
    is_mojibake = words.str.contains(MOJIBAKE_WORD).sum() > MAX_MOJIBAKE_FRACTION * len(words)
    if is_mojibake and 2 * (is_utf_8.sum() + is_truncated) < len(words):
        raise ValueError(f"it is not in UTF-8, UTF-16 or Windows-1252. {REMEDY}")
    if is_utf_8.any() or is_truncated:
        prefix, replacement, _ = data.decode("utf-8", "replace").partition("\ufffd")
        if not replacement:  # An earlier block was not UTF-8.
            raise ValueError("it mixes Windows-1252 and UTF-8. Save it as UTF-8 or pass --encoding")
        raise ValueError(INVALID_UTF_8_MESSAGE.format(line=line_offset + prefix.count("\n") + 1))
