"""The words that tables use for images, diagnoses, sexes, body sites and splits."""

import re
import unicodedata

ISIC_CLASSES = ("MEL", "NV", "BCC", "AK", "BKL", "DF", "VASC", "SCC")
ISIC_2018_CLASSES = ("MEL", "NV", "BCC", "AKIEC", "BKL", "DF", "VASC")
# A class in neither list is unknown, and so is never taken for benign.
BENIGN = frozenset({"NV", "BKL", "DF", "VASC", "benign"})
MALIGNANT = frozenset({"MEL", "BCC", "SCC", "AK", "AKIEC", "malignant"})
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


def slug(text: str) -> str:
    """Letters and digits only, so that `Lesion ID`, `lesion_id` and `lesionId` are one word."""
    return re.sub(r"[\W_]+", "", unicodedata.normalize("NFKC", text).casefold())


def _meanings(spellings: dict[str, str]) -> dict[str, str]:
    return {slug(word): to for to, words in spellings.items() for word in [to, *words.split(",")]}


_DIAGNOSES = _meanings(
    {
        "MEL": "melanoma, melanomas, malignant melanoma, melanoma invasive, invasive melanoma,"
        "melanoma in situ, melanoma NOS",
        "NV": "nevus, nevi, naevus, naevi, melanocytic nevus, melanocytic nevi,"
        "melanocytic naevus, melanocytic naevi",
        "BCC": "basal cell carcinoma",
        "AK": "actinic keratosis, actinic keratoses, solar keratosis, solar or actinic keratosis",
        "BKL": "benign keratosis, benign keratosis-like lesions, pigmented benign keratosis,"
        "seborrheic keratosis, seborrhoeic keratosis, solar lentigo, lichenoid keratosis,"
        "lichen planus like keratosis",
        "DF": "dermatofibroma",
        "VASC": "vascular, vascular lesion, vascular lesions,"
        "benign soft tissue proliferations - vascular",
        "SCC": "squamous cell carcinoma, squamous cell carcinoma NOS,"
        "squamous cell carcinoma in situ, squamous cell carcinoma invasive",
        # HAM10000's class holds both AK and SCC of ISIC 2019, so it is a spelling of neither.
        "AKIEC": "actinic keratoses and intraepithelial carcinoma",
    }
)
_SPLITS = _meanings(
    {
        "train": "training, train set, training set, trn",
        "validation": "val, valid, validate, validation set, dev",
        "test": "testing, test set, holdout, held out",
    }
)
_SEXES = _meanings(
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


def diagnosis(text: str) -> str | None:
    """The code for a known spelling of a diagnosis."""
    # "MEL?" and "melanoma+" say more than the bare word, so they stay classes of their own.
    return None if re.search(r"[?+<>]", text) else _DIAGNOSES.get(slug(text))


def class_name(text: str) -> str:
    """The code of a known diagnosis, or else the user's own class."""
    name = text.strip()
    return diagnosis(name) or ("UNK" if name.upper() == "UNK" else name)


def is_benign(name: str) -> bool:
    """Whether a name is a known spelling of a class in `BENIGN`."""
    return (diagnosis(name) or name.strip().casefold()) in BENIGN


def is_malignant(name: str) -> bool:
    """Whether a name is a known spelling of a class in `MALIGNANT`."""
    return (diagnosis(name) or name.strip().casefold()) in MALIGNANT


def split_name(text: str) -> str | None:
    """`train`, `validation` or `test`."""
    return _SPLITS.get(slug(text))


def sex_name(text: str) -> str | None:
    """One of `SEXES`, "" for a stated sex that is neither, or None for an unknown spelling."""
    return _SEXES.get(slug(text))


def site_name(text: str) -> str:
    """The one of `SITES` that a description of a body site falls in."""
    words = re.sub(r"[\W_]+", " ", text.casefold())
    found = (site for site, rule in _SITE_WORDS.items() if re.search(rf"\b({rule})s?\b", words))
    return next(found, "other")


def match_key(name: str) -> str:
    """The key on which a table's id meets a file's id or relative path. Folders are kept."""
    folded = unicodedata.normalize("NFD", name).casefold()
    key = unicodedata.normalize("NFC", folded).strip().replace("\\", "/")
    while key.startswith("./"):
        key = key[2:].lstrip()
    # Repeated, so that `a.jpg.jpg` and its stem have one key.
    while key.endswith(_ID_ENDINGS):
        key = key[: max(key.rfind("."), key.rfind("_"))].rstrip()
    return key
