import unicodedata

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lesion_core.catalog import vocabulary as words
from lesion_core.recipes import diagnoses


@pytest.mark.parametrize(
    ("text", "code"),
    [
        ("mel", "MEL"),
        (" Melanoma, NOS ", "MEL"),
        ("Naevus", "NV"),
        ("seborrheic_keratosis", "BKL"),
        ("akiec", "AKIEC"),
        ("Solar or actinic keratosis", "AK"),
        ("non-melanoma", None),
        ("melanoma?", None),
        ("UNK", None),
        ("", None),
    ],
)
def test_diagnosis(text, code):
    assert diagnoses.diagnosis(text) == code


def test_own_classes_keep_their_spelling():
    assert [diagnoses.class_name(t) for t in (" Spitz ", "bcc", "unk")] == ["Spitz", "BCC", "UNK"]
    assert all(map(diagnoses.is_malignant, ["Malignant", "AKIEC"]))
    assert not any(map(diagnoses.is_malignant, ["benign", "NV"]))


@pytest.mark.parametrize(
    ("name", "key"),
    [
        (" ISIC_0000017_downsampled.JPG ", "isic_0000017"),
        (".\\Ward 3\\a.b.png", "ward 3/a.b"),
        (unicodedata.normalize("NFD", "JOSÉ.jpeg"), "josé"),
        ("scan.2", "scan.2"),
        ("a_downsampled/b_1.tif", "a_downsampled/b_1"),
    ],
)
def test_match_key(name, key):
    assert words.match_key(name) == key


@settings(derandomize=True, deadline=None)
@given(st.text(), st.sampled_from(words.IMAGE_SUFFIXES))
def test_a_file_and_its_stem_share_a_stable_key(stem, suffix):
    key = words.match_key(stem)
    assert words.match_key(key) == key
    assert words.match_key(f"./{stem}{suffix.upper()}") == key
    assert words.match_key(unicodedata.normalize("NFD", stem)) == key


@pytest.mark.parametrize(
    ("text", "site"),
    [
        *((site, site) for site in words.SITES),
        ("posterior torso", "torso"),
        ("Head and neck", "head/neck"),
        ("left forearm", "upper extremity"),
        ("back of hand", "upper extremity"),
        ("sole of foot", "palms/soles"),
        ("acral", "palms/soles"),
        ("Anogenital region", "oral/genital"),
        ("near the scar", "other"),
    ],
)
def test_site_name(text, site):
    assert words.site_name(text) == site


def test_split_name():
    found = [words.split_name(text) for text in ("Training", "VAL", "hold-out", "1", "")]
    assert found == ["train", "validation", "test", None, None]
