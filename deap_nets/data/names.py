"""Normalisation of column names and cell values, for comparing them."""

import re
import unicodedata
from contextlib import suppress

_IDENTIFIER_NAME = re.compile(
    r"\b(id|uid|key|no|nr|serial)$|^id |^(idx|index|row|row ?(id|names|number)|unnamed 0)$"
)


def normalize_name(name: object) -> str:
    """Return a column name without letter case, spaces and underscores."""
    return re.sub(r"[\s_]+", "", unicodedata.normalize("NFKC", str(name)).casefold())


def normalize_spelling(value: str) -> str:
    """Return a value without letter case and final full stops.

    Codes of one or two characters, such as "Aa" and "aa", are returned unchanged.
    """
    normalized = unicodedata.normalize("NFKC", value).rstrip(".")
    return normalized.casefold() if len(normalized) > 2 else value


def repair_mojibake(text: str) -> str:
    """Undo the decoding of UTF-8 as Windows-1252, which affects some runs of format 1."""
    with suppress(UnicodeError):
        return text.encode("cp1252").decode()
    return text


def generate_column_names(column_count: int) -> list[str]:
    """Return the column names of a table that has no header."""
    return [f"column {position}" for position in range(1, column_count + 1)]


def split_words(name: str) -> list[str]:
    """Split "PassengerId" or "passenger_id" into ["passenger", "id"]."""
    return re.findall(r"[^\W_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower())


def is_identifier_name(name: str) -> bool:
    """Return whether a column is named as identifiers are, such as "id" or "Order No"."""
    return bool(_IDENTIFIER_NAME.search(" ".join(split_words(name))))
