from types import SimpleNamespace

import numpy as np
import pytest
from helpers import SHARED, needs_shared

from lesion_core.catalog.fingerprint import as_array, fingerprint, near_pairs
from lesion_core.catalog.identity import count_groups, with_groups
from lesion_core.catalog.join import join, join_files
from lesion_core.catalog.listing import File, ids_of, list_files
from lesion_core.catalog.picture_joins import Join
from lesion_core.catalog.tables import read_table
from lesion_core.errors import LesionError
from lesion_core.imaging.decode import decode
from lesion_core.pipeline import request
from lesion_core.recipes.loading import parse_recipe, read_recipe


def check_labels(catalog, recipe):
    request.check_labels(SimpleNamespace(catalog=lambda: catalog, recipe=recipe))


def files(*paths):
    return [File("/data", path, "", f"{at:032x}"[::-1]) for at, path in enumerate(paths)]


def joined(paths, *tables):
    parsed = {f"/t{n}.csv": read_table(t.encode(), f"t{n}.csv") for n, t in enumerate(tables)}
    return join(files(*paths), parsed)


def test_ids_take_only_as_much_path_as_they_need():
    found = files("a/1.jpg", "b/1.jpg", "a/2.jpg", "c/3.jpg", "c/3.png")
    found.append(found[2]._replace(path="copy/2.jpg"))
    assert ids_of(found) == ["a/1", "b/1", "2", "c/3.jpg", "c/3.png", "2"]


def test_ids_match_with_or_without_extension_folder_or_downsampled():
    table = "image,label\nISIC_0000001,mel\nb.JPG,Melanoma\nC:\\x\\sub\\c.png,nv\nabsent,nv"
    paths = ["ISIC_0000001_downsampled.jpg", "B.jpg", "sub/c.png", "d.jpg"]
    assert joined(paths, table).images["label"].tolist() == ["MEL", "MEL", "NV", ""]


def test_a_row_that_could_mean_two_pictures_is_reported_and_labels_neither():
    catalog = joined(["a/1.jpg", "b/1.jpg"], "image,label\n1,MEL")
    assert catalog.images["label"].tolist() == ["", ""]
    assert "row 2: 1 could be a/1 or b/1" in catalog.notes[0]
    assert joined(["a/1.jpg", "b/1.jpg"], "image,label\nb/1,MEL").images["label"].tolist() == [
        "",
        "MEL",
    ]


def test_conflicting_labels_name_their_rows():
    with pytest.raises(LesionError, match=r"t1.csv row 3: a is NV here and MEL in t0.csv row 2"):
        joined(["a.jpg"], "image,label\na,MEL", "image,label\nb,MEL\na,nevus")


def test_no_match_shows_an_example_of_each_side():
    with pytest.raises(LesionError, match=r"such as 'x_1'.*such as 'a'"):
        check_labels(joined(["a.jpg"], "image,label\nx_1,MEL"), parse_recipe(read_recipe("demo")))


@pytest.mark.parametrize(
    ("paths", "labels"),
    [
        (["melanoma/1.jpg", "nv/p7/2.jpg", "3.jpg"], ["MEL", "NV", ""]),
        (["train/wart/1.jpg", "test/nevus/2.jpg", "unlabelled/3.jpg"], ["wart", "NV", ""]),
        (["benign/1.jpg", "malignant/2.jpg", "2027-01/3.jpg"], ["benign", "malignant", ""]),
        (["mel/1.jpg", "nv/2.jpg", "other/3.jpg", "batch7/4.jpg"], ["MEL", "NV", "other", ""]),
        (["images_part_1/1.jpg", "images_part_2/2.jpg"], ["", ""]),
    ],
)
def test_a_folder_to_a_class(paths, labels):
    assert joined(paths).images["label"].tolist() == labels


def test_folders_keep_labelling_a_source_that_no_table_covers():
    old = [
        File("/melanoma", path, "", path) for path in ("benign/1.jpg", "nv/2.jpg", "jones/3.jpg")
    ]
    table = read_table(b"image,label\na,MEL", "t.csv")
    labels = join(old + files("a.jpg", "nv/b.jpg"), {"/t.csv": table}).images["label"]
    assert labels.tolist() == ["benign", "NV", "", "MEL", ""]


def test_a_row_for_another_folders_image_labels_nothing_here():
    table = "image,label\nsiteB/001.jpg,mel\ndata/002.jpg,nv"
    assert joined(["001.jpg", "002.jpg"], table).images["label"].tolist() == ["", "NV"]


def test_the_users_source_column_wins_over_a_guess_from_the_ids():
    table = "image,lesion_id,source\na,HAM_1,Vienna\nb,HAM_2,"
    assert joined(["a.jpg", "b.jpg"], table).images["source"].tolist() == ["Vienna", "HAM"]


def test_lesions_numbered_within_each_patient_do_not_join_patients():
    images = joined(["a.jpg", "b.jpg"], "image,lesion_id,patient_id\na,1,P1\nb,1,P2").images
    assert with_groups(images)["group"].nunique() == 2


def test_isic_lesion_ids_are_picked_up_or_training_is_refused(tmp_path):
    truth = tmp_path / "ISIC_2019_Training_GroundTruth.csv"
    truth.write_text(
        "image,MEL,NV,BCC,AK,BKL,DF,VASC,SCC,UNK\nISIC_0000001,1,0,0,0,0,0,0,0,0\nISIC_0000002,0,1,0,0,0,0,0,0,0"
    )
    images, recipe = (
        files("ISIC_0000001.jpg", "ISIC_0000002.jpg"),
        parse_recipe(read_recipe("demo")),
    )
    with pytest.raises(LesionError, match=r"ISIC_2019_Training_Metadata\.csv"):
        check_labels(join_files(images, [truth]), recipe)
    (tmp_path / "ISIC_2019_Training_Metadata.csv").write_text(
        "image,lesion_id\nISIC_0000001,L1\nISIC_0000002,"
    )
    check_labels(catalog := join_files(images, [truth]), recipe)
    assert catalog.images["links"].tolist() == [("lesion:l1",), ()]


def test_groups_follow_every_kind_of_tie():
    paths = ["a.jpg", "b.jpg", "c.jpg", "ISIC_0000001.jpg", "ISIC_0000001_downsampled.jpg"]
    table = "image,lesion_id,patient_id\na,L1,\nb,L1,P1\nc,L2,P1"
    images = joined([*paths, "x.jpg", "y.jpg", "z.jpg", "copy of z.jpg", "alone.jpg"], table).images
    images.loc[8, "content"] = images.loc[7, "content"]
    rows = with_groups(images, [Join(*images["content"][5:7], "aligned", 0.4)])
    assert rows["group"].factorize()[0].tolist() == [0, 0, 0, 1, 1, 2, 2, 3, 3, 4]
    assert count_groups(rows) == {"ids": 2, "copies": 1, "likeness": 1, "nothing": 1}


def test_copies_are_found_among_many_without_false_pairs():
    random = np.random.default_rng(0)
    prints = random.integers(0, 256, (5000, 64), np.uint8)
    noise = np.packbits(random.random((50, 512)) < 0.06, axis=1)
    pairs = near_pairs(np.vstack([prints, prints[:50] ^ noise]))
    assert pairs.tolist() == [[at, 5000 + at] for at in range(50)]


@needs_shared
def test_the_challenges_encoding_of_a_picture_is_recognised():
    others = sorted((SHARED / "reencoded").iterdir())
    paths = others + [p for o in others if (p := SHARED / "isic2019/images" / o.name).exists()]
    prints = as_array([fingerprint(decode(path.read_bytes()).pixels) for path in paths])
    assert [paths[a].name == paths[b].name for a, b in near_pairs(prints)] == [True] * 4


@needs_shared
@pytest.mark.parametrize(
    "table",
    [
        "isic2019/ISIC_2019_Training_GroundTruth.csv",
        "tables/HAM10000_metadata.csv",
        "tables/ISIC2018_Task3_Training_GroundTruth.csv",
        "tables/archive_export_2026.csv",
    ],
)
def test_every_layout_gives_the_sample_its_labels_and_lesions(table):
    catalog = join_files(list_files([str(SHARED / "isic2019/images")]).files, [SHARED / table])
    assert (catalog.images["label"] == "MEL").sum() == 246
    assert with_groups(catalog.images)["group"].nunique() == 1010


def lesion_groups(rows, header="image,lesion_id,case_id"):
    table = "\n".join([header, *(f"i{n},{a},{b}" for n, (a, b) in enumerate(rows))])
    return with_groups(joined([f"i{n}.jpg" for n in range(len(rows))], table).images)["group"]


def test_a_lesion_that_is_seen_at_several_visits_stays_one_group():
    pairs = [(lesion, visit) for lesion in range(30) for visit in range(3)]
    assert lesion_groups([(f"L{a}", f"C{a}-{b}") for a, b in pairs]).nunique() == 30
    assert lesion_groups([(f"L{a}", f"visit {b}") for a, b in pairs]).nunique() == 1
    assert lesion_groups([(b, f"P{a}") for a, b in pairs]).nunique() == 30  # numbered by patient


def test_leading_zeros_do_not_part_a_lesion_or_a_patient():
    rows = [("0007", ""), ("7", ""), ("70", ""), ("a", "012"), ("b", "12"), ("0", ""), ("00", "")]
    assert lesion_groups(rows).factorize()[0].tolist() == [0, 0, 1, 2, 2, 3, 3]


@pytest.mark.parametrize("placeholder", ["anonymous", "000", "999"])
def test_an_id_on_most_rows_is_refused_as_a_placeholder(placeholder):
    def check(patient, split=""):
        rows = (f"i{n},{'AB'[n % 2]},{patient(n)},{split * (n < 40)}" for n in range(60))
        catalog = joined(
            [f"i{n}.jpg" for n in range(60)], "\n".join(["image,label,mrn,split", *rows])
        )
        check_labels(catalog, parse_recipe(read_recipe("demo")))

    with pytest.raises(LesionError, match="40 of the 60 labelled images have the patient id"):
        check(lambda n: placeholder if n < 40 else f"P{n}")
    check(lambda n: placeholder if n < 40 else f"P{n}", "train")
    check(lambda n: f"P{n % 3}")


@pytest.mark.parametrize(
    ("number", "name", "unknown", "needs_ids"),
    [
        (24_306, "labels.csv", 0, True),
        (24_306, "ISIC_2019_Test_GroundTruth.csv", 0, True),
        (60_000, "labels.csv", 0, True),
        (34_524, "training.csv", 0, False),
        (60_000, "labels.csv", 1, False),
        (60_000, "ISIC_2019_Test_GroundTruth.csv", 0, False),
    ],
)
def test_only_isics_training_tables_need_lesion_ids(tmp_path, number, name, unknown, needs_ids):
    header, image = "image,MEL,NV,BCC,AK,BKL,DF,VASC,SCC,UNK", f"ISIC_{number:07d}"
    (tmp_path / name).write_text(f"{header}\n{image},{1 - unknown},0,0,0,0,0,0,0,{unknown}")
    assert bool(join_files(files(f"{image}.jpg"), [tmp_path / name]).unlinked) == needs_ids
