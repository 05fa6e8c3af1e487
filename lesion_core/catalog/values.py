"""What one cell of a table means. A ValueError finishes the sentence "X in column Y ..."."""

import math
import re
import unicodedata

from lesion_core.catalog.vocabulary import class_name, sex_name, site_name, split_name

_PLACEHOLDERS = (
    "|-|--|---|\N{EN DASH}|\N{EM DASH}|.|?|??|???|na|n/a|n.a.|<na>|nan|none|null|nil|\\n|unk|"
    "unknown|missing|tbd|(blank)|not available|not applicable|not known|not recorded|"
    "not specified|unspecified|unlabeled|unlabelled|"
    "#n/a|#nv|#ref!|#value!|#name?|#null!|#num!|#div/0!"
)
_MISSING = frozenset(_PLACEHOLDERS.split("|"))
_FLAGS = {
    **dict.fromkeys(["1", "true", "yes", "y", "x", "wahr", "vrai", "verdadero"], True),
    **dict.fromkeys(["0", "false", "no", "n", "falsch", "faux", "falso"], False),
}
_NUMBER = re.compile(r"(\d+)[.,]0+|\d(?:[.,]\d+)?[eE]\+\d+")
_AGE = re.compile(r"(?:>=?|≥)? ?(\d+(?:[.,]\d+)?) ?\+? ?(?:y|yrs?|years?(?: old)?)?", re.I)
_OLDEST = 130


def is_missing(text: str) -> bool:
    return text.casefold() in _MISSING


def identifier(text: str) -> str:
    """An id as it was before a spreadsheet took it for a number."""
    if "\n" in text or "\r" in text:
        raise ValueError("runs over several lines, so may hide other rows. Check its quotes.")
    number = _NUMBER.fullmatch(text)
    if number and not number[1]:
        raise ValueError(
            "was rounded by a spreadsheet, so different ids may now look alike. "
            "Export the table again with this column formatted as text."
        )
    return number[1] if number else text


def name(text: str) -> str:
    """A lesion, patient or source. A placeholder must never become an id that rows share."""
    if is_missing(text):
        return ""
    return unicodedata.normalize("NFC", " ".join(identifier(text).split()))


def label(text: str) -> str:
    return class_name(text if text.upper() == "UNK" else name(text))


def is_flag(text: str) -> bool:
    return _flag_word(text) in _FLAGS


def flag(text: str) -> bool | None:
    """A cell of a one-hot table; None where it is blank."""
    if not is_missing(text) and not is_flag(text):
        raise ValueError("is neither 0 nor 1. Give each image a 1 in the column of its class.")
    return _FLAGS.get(_flag_word(text))


def _flag_word(text: str) -> str:
    return re.sub(r"[.,]0+(e\+0+)?$", "", text.casefold())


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
    match = _AGE.fullmatch(text)
    if not match or (years := float(match[1].replace(",", "."))) > _OLDEST:
        raise ValueError(f"is not an age. Write years from 0 to {_OLDEST}, or leave it empty.")
    return years
