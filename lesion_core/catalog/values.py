"""Parsers for single cells. A ValueError's text completes the sentence "X in column Y ..."."""

import math
import re
import unicodedata

from lesion_core.catalog.vocabulary import match_key, sex_name, site_name, split_name
from lesion_core.recipes.diagnoses import class_name

_PLACEHOLDERS = (
    "|-|--|---|\N{EN DASH}|\N{EM DASH}|?|??|???|na|n/a|n.a|<na>|nan|none|null|nil|\\n|unk|"
    "unknown|missing|tbd|(blank)|not available|not applicable|not known|not recorded|"
    "not specified|unspecified|unlabeled|unlabelled|"
    "#n/a|#nv|#ref!|#value!|#name?|#null!|#num!|#div/0!"
)
_MISSING = frozenset(_PLACEHOLDERS.split("|"))
_FLAGS: dict[object, bool] = {
    **dict.fromkeys([1, "true", "yes", "y", "x", "wahr", "vrai", "verdadero"], True),
    **dict.fromkeys([0, "false", "no", "n", "falsch", "faux", "falso"], False),
}
_NUMBER = re.compile(r"\d+([.,]\d+)?(e[+-]\d+)?")
_WHOLE = re.compile(r"(\d+)[.,]0+")
# 1.23E+11 has lost digits, and 1,000 or 1.000 may be one or a thousand.
_REFORMATTED = re.compile(r"\d([.,]\d+)?[eE]\+\d+|[1-9]\d{0,2}(([,\xa0\u202f]\d{3})+|\.000)")
_AGE_WORDS = re.compile(r"^(>=?|≥) ?| ?\+? ?(y|yrs?|years?( old)?)?$")
_OLDEST = 130


def is_missing(text: str) -> bool:
    return text.casefold().rstrip(".") in _MISSING


def identifier(text: str) -> str:
    """Parse an id, undoing a spreadsheet's number formatting or refusing it if digits are lost."""
    if "\n" in text or "\r" in text:
        raise ValueError("runs over several lines, so may hide other rows. Check its quotes.")
    if not text[:1].isdigit():
        return text
    if _REFORMATTED.fullmatch(text):
        raise ValueError(
            "was reformatted as a number, so it may no longer be the id it was. "
            "Export the table again with this column formatted as text."
        )
    return whole[1] if (whole := _WHOLE.fullmatch(text)) else text


def image_key(text: str) -> str:
    if is_missing(text) or not (key := match_key(identifier(text))):
        raise ValueError("names no image, so the row cannot be used. Fill it in or remove the row.")
    return key


def name(text: str) -> str:
    """Parse a lesion, patient or source. Placeholders give "", so that they group no rows."""
    if is_missing(text):
        return ""
    return unicodedata.normalize("NFC", " ".join(identifier(text).split()))


def category(text: str) -> str:
    """Parse a cell of any other column. A spreadsheet may have turned 3 into 3.0."""
    whole = _WHOLE.fullmatch(text)
    return "" if is_missing(text) else whole[1] if whole else " ".join(text.split())


def label(text: str) -> str:
    return class_name(text if text.upper() == "UNK" else name(text))


def is_flag(text: str) -> bool:
    return _number_or_word(text) in _FLAGS


def flag(text: str) -> bool | None:
    """A cell of a one-hot table; None where it is blank."""
    if not is_missing(text) and not is_flag(text):
        raise ValueError("is neither 0 nor 1. Give each image a 1 in the column of its class.")
    return _FLAGS.get(_number_or_word(text))


def _number_or_word(text: str) -> float | str:
    word = unicodedata.normalize("NFKC", text).casefold()
    return float(word.replace(",", ".")) if _NUMBER.fullmatch(word) else word


def split(text: str) -> str:
    found = "" if is_missing(text) else split_name(text)
    if found is None:
        raise ValueError(
            "is not a split, and a guess could put test images into training. "
            "Write train, validation or test, or leave it empty."
        )
    return found


def sex(text: str) -> str:
    found = "" if is_missing(text) else sex_name(text)
    if found is None:
        raise ValueError("is not a known sex. Write female, male or other, or leave it empty.")
    return found


def site(text: str) -> str:
    return "" if is_missing(text) else site_name(text)


def age(text: str) -> float:
    if is_missing(text):
        return math.nan
    years = _number_or_word(_AGE_WORDS.sub("", text.casefold()))
    if isinstance(years, str) or years > _OLDEST:
        raise ValueError(f"is not an age. Write years from 0 to {_OLDEST}, or leave it empty.")
    return years
