"""The words that tables use for images, sexes, body sites and splits."""

import re
import unicodedata

from lesion_core.recipes.diagnoses import meanings, slug

IMAGE_SUFFIXES = (".jpg", ".jpeg", ".png", ".tif", ".tiff", ".bmp", ".webp")
SEXES = ("female", "male")
SITES = (
    "head/neck",
    "torso",
    "upper extremity",
    "lower extremity",
    "palms/soles",
    "oral/genital",
    "other",
)


_SPLITS = meanings(
    {
        "train": "training, train set, training set, trn",
        "validation": "val, valid, validate, validation set, dev",
        "test": "testing, test set, holdout, held out",
    }
)
_SEXES = meanings(
    {
        "female": "f, w, woman, women",
        "male": "m, man, men",
        "": "other, o, u, x, diverse, intersex, non-binary, undisclosed",
    }
)
# First match wins: "acral palms or soles" and "sole of foot" must not fall to a limb.
# The Archive's "acral NOS" is any hand or foot, which ISIC 2019 counts with the limb.
_SITE_WORDS = {
    "palms/soles": "acral(?! nos)|palm|palmar|sole|plantar",
    "oral/genital": "oral|genital|anogenital|perianal",
    "upper extremity": "upper (extremity|extremitie|limb)|arm|forearm|elbow|wrist|hand|finger",
    "lower extremity": "lower (extremity|extremitie|limb)|leg|thigh|knee|calf|ankle|foot|feet|toe",
    "head/neck": "head|neck|face|scalp|ear|nose|cheek|forehead|temple|chin|lip|eyelid",
    "torso": "torso|trunk|back|chest|abdomen|breast|flank|shoulder|buttock",
}
_ID_ENDINGS = (*IMAGE_SUFFIXES, "_downsampled")


def split_name(text: str) -> str | None:
    """Map a spelling to `train`, `validation` or `test`; None if it is unknown."""
    return _SPLITS.get(slug(text))


def sex_name(text: str) -> str | None:
    """One of `SEXES`, "" for a stated sex that is neither, or None for an unknown spelling."""
    return _SEXES.get(slug(text))


def site_name(text: str) -> str:
    """Map a description of a body site to one of `SITES`."""
    words = re.sub(r"[\W_]+", " ", text.casefold())
    found = (site for site, rule in _SITE_WORDS.items() if re.search(rf"\b({rule})s?\b", words))
    return next(found, "other")


def match_key(name: str) -> str:
    """Normalise a table's id or a file's path, so that the two compare. Folders are kept."""
    folded = unicodedata.normalize("NFD", name).casefold()
    key = unicodedata.normalize("NFC", folded).strip().replace("\\", "/")
    while key.startswith("./"):
        key = key[2:].lstrip()
    # Repeated, so that `a.jpg.jpg` and its stem have one key.
    while key.endswith(_ID_ENDINGS):
        key = key[: max(key.rfind("."), key.rfind("_"))].rstrip()
    return key
