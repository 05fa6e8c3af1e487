import csv
import io
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lesion_core.catalog import cells
from lesion_core.catalog.csv_out import csv_bytes, spreadsheet_safe, unescaped
from lesion_core.catalog.tables import COLUMNS, read_table
from lesion_core.errors import LesionError

DATA = Path(__file__).resolve().parents[3] / "shared" / "data"
real_data = pytest.mark.skipif(not DATA.is_dir(), reason="../shared/data is absent")
seeded = settings(derandomize=True, deadline=None, max_examples=150)
ISIC_2019 = "image,MEL,NV,BCC,AK,BKL,DF,VASC,SCC,UNK\nISIC_0000001,0,0,0,0,0,0,0,0,1\n"
ISIC_2018 = "image,MEL,NV,BCC,AKIEC,BKL,DF,VASC\nISIC_0000001,0,0,0,1,0,0,0\n"


def read(text, name="labels.csv"):
    return read_table(text.encode(), name)


def real(path):
    return read_table((DATA / path).read_bytes(), path).rows.set_index("key")


def test_a_plain_table():
    table = read(
        "Our study, 2024\n\n"
        "File Name,Diagnosis,Lesion ID,Patient,Split,Gender,Body site,Hospital,Age (years)\n"
        "A.JPG,melanoma,12.0,p1,Val,F,left leg,North,0\n"
        ",,,\n"
        "b,n/a,unknown,-,,unknown,,,\n"
    )
    assert tuple(table.rows) == COLUMNS
    assert table.has == set(COLUMNS)
    assert table.rows.iloc[0].tolist() == [
        *(4, "A.JPG", "a", "MEL", "12", "p1"),
        *("validation", "female", "lower extremity", "North", 0),
    ]
    assert table.rows.iloc[1].tolist()[:-1] == [6, "b", "b", *[""] * 7]
    assert np.isnan(table.rows.age[1])


@pytest.mark.parametrize(
    ("text", "labels"),
    [
        ("image,label\na,Wart\nb,wart\nc,wart\nd,unk", ["wart", "wart", "wart", "UNK"]),
        ("image,label\na,0.0\nb,1\nimage,label\n---,---\nc,1.0", ["0", "1", "1"]),
        ("image,wart,mole\na,TRUE,FALSE\nb,,x\nc,0,0", ["wart", "mole", ""]),
        ("image;MEL;NV;rare\na;1,0;0,0;0\nb;0;0;1,00E+00", ["MEL", "rare"]),
        (",image,wart,mole,notes\n0,a,1,0,big\n1,b,0,1,", ["wart", "mole"]),
        ("image,age,wart,mole\na,4,1,0\nb,5,0,1", ["wart", "mole"]),
        ("image,MEL,NV,score_weight,validation_weight\na,1,0,1,1", ["MEL"]),
        ("image_id,melanoma,seborrheic_keratosis\na,0,0\nb,0,1\nc,,", ["NV", "BKL", ""]),
        ("image,MEL,BKL\na,0,0", [""]),
        ("isic_id,diagnosis\na,wart", ["wart"]),
        ("isic_id,copyright_license,diagnosis\na,CC-0,wart\nb,CC-0,nevus", ["", "NV"]),
        ("isic_id,diagnosis_3,label\na,Nevus,mine", ["mine"]),
        (
            "isic_id,diagnosis_2,diagnosis_3\n"
            "a,Benign soft tissue proliferations - Vascular,Hemangioma\nb,,Melanoma metastasis",
            ["VASC", ""],
        ),
        (ISIC_2019, ["UNK"]),
        (ISIC_2018, ["AKIEC"]),
    ],
)
def test_labels(text, labels):
    assert read(text).rows.label.tolist() == labels


def test_findings_in_a_metadata_table_are_not_classes():
    table = read("image,age,itch,bleed\na,40,1,1\nb,50,0,0\nc,60,1,0")
    assert table.has == {"row", "image", "key", "age"}


def test_ages():
    table = read("image;age\na;45,5\nb;85+\nc;>89\nd;3 years\ne;6.0E+01")
    assert table.rows.age.tolist() == [45.5, 85, 89, 3, 60]


@pytest.mark.parametrize(
    ("text", "name", "companion"),
    [
        (ISIC_2019, "labels.csv", "ISIC_2019_Training_Metadata.csv"),
        (ISIC_2019, "x/ISIC_2019_Test_GroundTruth.csv", "ISIC_2019_Test_Metadata.csv"),
        (ISIC_2018, "labels.csv", "ISIC2018_Task3_Training_LesionGroupings.csv"),
        (ISIC_2019.replace("ISIC_", "own_"), "labels.csv", None),
        (ISIC_2019.replace("UNK", "lesion_id"), "labels.csv", None),
        ("image,label\nISIC_0000001,MEL", "ISIC_2019_Training_GroundTruth.csv", None),
    ],
)
def test_companion(text, name, companion):
    assert read(text, name).companion == companion


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"", "is empty"),
        (b"PK\x03\x04abc", "Excel workbook.*CSV"),
        (b"\xff\xd8\xff\xe0\0\x10JFIF\0\x01\x81", "binary data"),
        (b"a.jpg,MEL\nb.jpg,NV", "no header"),
        (b"image,label\n", "no rows"),
        (b"image,label,Label\na,MEL,NV", "2 columns named 'label'"),
        (b"image,label\na,NV\n,MEL", "row 3.*names no image"),
        (b"image,label\n#REF!,MEL", "row 2.*names no image"),
        (b"image,label\na,Melanoma, NOS", "row 2 has 3 cells"),
        (b"image,label\na,NV\nb;MEL", "row 3.*one separator"),
        (b'image,label,note\na,NV,"big\nb,MEL,', "row 2.*quotation mark"),
        (b'image,label\na,"NV\nb,MEL"', "row 2.*several lines"),
        (b'image,note,age\na,"two\nlines",4\nb,,40-49', "row 4.*not an age"),
        (b"image,MEL,NV\na,0,1\nb,1,1", "row 3: MEL and NV"),
        (b"image,MEL,NV\na,0.3,0.7", "row 2.*neither 0 nor 1"),
        (b"image,wart,mole\na,0,1\nb,1,0\nc,l,0", "row 4.*neither 0 nor 1"),
        (b"image,patient\na,1.23E+11", "row 2.*formatted as text"),
        (b"image;patient\na;1,000", "row 2.*formatted as text"),
        (b"image,split\na,2", "row 2.*not a split"),
        (b"image,sex\na,1", "row 2.*not a known sex"),
    ],
)
def test_refusals_name_the_file_the_row_and_the_cause(data, message):
    with pytest.raises(LesionError, match=f"(?s)^t.csv .*{message}"):
        read_table(data, "t.csv")


def test_a_table_over_the_limit_is_refused(monkeypatch):
    monkeypatch.setattr(cells, "MAX_BYTES", 10)
    with pytest.raises(LesionError, match="larger than"):
        read("image,label\na,MEL")


NAMES = ["José 1", "Müller, 2", "a;b", 'the "big" one', "Hôpital|Nord", "ISIC_0000001", "Åsa"]


@seeded
@given(
    rows=st.lists(st.tuples(st.sampled_from(NAMES), st.sampled_from(NAMES)), min_size=1),
    separator=st.sampled_from(",;\t|"),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "cp1252"]),
    newline=st.sampled_from(["\n", "\r\n", "\r"]),
    title=st.sampled_from(["", "sep=;\n", "Image, by ward\n\n"]),
    pad=st.sampled_from(["", " ", "\xa0"]),
)
def test_how_a_table_was_saved_does_not_matter(rows, separator, encoding, newline, title, pad):
    out = io.StringIO()
    writer = csv.writer(out, delimiter=separator, lineterminator=newline)
    writer.writerows([cell + pad for cell in row] for row in [("IMAGE", "Label"), *rows])
    found = read_table((title + out.getvalue()).encode(encoding), "t.csv").rows
    assert list(zip(found.image, found.label, strict=True)) == rows


@seeded
@given(st.lists(st.text(st.characters(categories="LNPS"), max_size=20), min_size=1), st.data())
def test_ids_that_we_write_are_read_back(tails, data):
    ids = [data.draw(st.sampled_from(["", "=", "+", "-", "@", "'="])) + f"i{t}i" for t in tails]
    written = csv_bytes({"image": ids, "label": ["NV"] * len(ids)})
    assert read_table(written, "t.csv").rows.image.tolist() == ids


@seeded
@given(st.sampled_from([b"image,label\n", b"id;MEL;NV;age\n", b""]), st.binary())
def test_any_bytes_are_read_or_refused(header, body):
    with suppress(LesionError):
        assert all(read_table(header + body, "t.csv").rows.key)


@seeded
@given(st.text("'=+-@\t\ra1"))
def test_escaping_is_safe_and_reversible(text):
    assert not spreadsheet_safe(text).startswith(tuple("=+-@\t\r"))
    assert unescaped(spreadsheet_safe(text)) == text


def test_csv_bytes():
    columns = {
        "=a": ["-x", "é,"],
        "p": np.array([0, np.nan], np.float32),
        "n": [-1, 2],
        "ok": np.array([True, False]),
    }
    expected = "'=a,p,n,ok\r\n'-x,0.0,-1,true\r\n\"é,\",,2,false\r\n".encode()
    assert csv_bytes(columns) == csv_bytes(pd.DataFrame(columns)) == expected


def test_writing_csv_loads_no_pandas():
    code = "import sys, lesion_core.catalog.csv_out; sys.exit('pandas' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


@real_data
@pytest.mark.parametrize(
    ("path", "counts"),
    [
        ("isic2017/ISIC-2017_Training_Part3_GroundTruth.csv", {"NV": 1372, "MEL": 374, "BKL": 254}),
        ("isic2017/ISIC-2017_Training_Data_metadata.csv", {"": 2000}),
        ("tables/ISIC_2020_Training_GroundTruth_v2.csv", {"": 245, "NV": 52, "MEL": 2, "BKL": 1}),
        (
            "tables/archive_export_2025.csv",
            {"NV": 69, "MEL": 20, "BKL": 5, "": 3, "AK": 2, "SCC": 1},
        ),
    ],
)
def test_real_class_counts(path, counts):
    assert real(path).label.value_counts().to_dict() == counts


@real_data
def test_real_layouts_agree_about_the_same_images():
    ham = real("tables/HAM10000_metadata.csv")
    truth, metadata, archive, truth_2018, groups_2018 = (
        real(path).loc[ham.index]
        for path in (
            "isic2019/ISIC_2019_Training_GroundTruth.csv",
            "isic2019/ISIC_2019_Training_Metadata.csv",
            "tables/archive_export_2026.csv",
            "tables/ISIC2018_Task3_Training_GroundTruth.csv",
            "tables/ISIC2018_Task3_Training_LesionGroupings.csv",
        )
    )
    assert archive.label.equals(truth.label)
    assert ham.label.equals(truth_2018.label)
    assert ham.label.equals(truth.label.replace(["AK", "SCC"], "AKIEC"))
    assert ham.lesion.equals(metadata.lesion) and ham.lesion.equals(groups_2018.lesion)
    assert ham.sex.equals(metadata.sex) and ham.age.equals(metadata.age)
    assert ham.site.equals(archive.site)
