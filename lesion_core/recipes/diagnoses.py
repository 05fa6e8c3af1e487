"""The diagnoses that Lesionflow knows, and their usual spellings."""

import re
import unicodedata

ISIC_CLASSES = ("MEL", "NV", "BCC", "AK", "BKL", "DF", "VASC", "SCC")
ISIC_2018_CLASSES = ("MEL", "NV", "BCC", "AKIEC", "BKL", "DF", "VASC")
# A class in neither list is unknown, and so is never taken for benign.
BENIGN = frozenset({"NV", "BKL", "DF", "VASC", "benign"})
MALIGNANT = frozenset({"MEL", "BCC", "SCC", "AK", "AKIEC", "malignant"})


def slug(text: str) -> str:
    """Letters and digits only, so that `Lesion ID`, `lesion_id` and `lesionId` are one word."""
    return re.sub(r"[\W_]+", "", unicodedata.normalize("NFKC", text).casefold())


def meanings(spellings: dict[str, str]) -> dict[str, str]:
    """Invert {name: "comma-separated spellings"} into a lookup by `slug`."""
    return {slug(word): to for to, words in spellings.items() for word in [to, *words.split(",")]}


_DIAGNOSES = meanings(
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
