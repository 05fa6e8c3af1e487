import hashlib

import numpy as np
import pyarrow.parquet as pq
import pytest
import zarr
from helpers import flip_a_bit
from hypothesis import given, settings
from hypothesis import strategies as st

from lesion_core.errors import LesionError, MissingResults
from lesion_core.extraction.tables import write_results
from lesion_core.pipeline.upkeep.erase import rewrite
from lesion_core.store.locations import absolute
from lesion_core.store.packing import pack, unpack
from lesion_core.store.results import ResultSet
from lesion_core.store.setup import Place, StoredSetup
from lesion_core.store.workspace import Workspace

KEY = "features-test"


def row(number):
    return hashlib.md5(bytes([number])).hexdigest(), 0


def values(numbers):
    return np.array([[number, 0, -number] for number in numbers], np.float32)


def store(folder, *parts):
    workspace = Workspace(folder, create=True)
    for numbers in parts:
        write_results(workspace, KEY, list(map(row, numbers)), list(values(numbers)))
    return ResultSet(workspace.results(KEY))


@settings(max_examples=25)
@given(st.lists(st.sets(st.integers(0, 20), min_size=1), min_size=1, max_size=5), st.randoms())
def test_rows_come_back_once_and_in_order_before_and_after_merging(tmp_path_factory, parts, random):
    results = store(tmp_path_factory.mktemp("w"), *map(sorted, parts))
    numbers = sorted(set().union(*parts))
    random.shuffle(numbers)
    early_reader = ResultSet(results.folder)
    early_reader.index()
    rewrite(results, lambda content: True)
    assert sum(map(len, results.parts().values())) == len(numbers)
    for reader in (results, early_reader):
        np.testing.assert_array_equal(reader.values(list(map(row, numbers))), values(numbers))


def test_plain_zarr_and_pyarrow_read_a_part(tmp_path):
    store(tmp_path, [0, 0 + 1], [2])
    (tmp_path / "results" / KEY / "rows" / ".stray.tmp").write_text("half")
    assert pq.read_table(tmp_path / "results" / KEY / "rows").num_rows == 3
    (array,) = (tmp_path / "results" / KEY / "values").glob("*-2.zarr")
    np.testing.assert_array_equal(zarr.open_array(array)[:], values([0, 1]))


@pytest.mark.parametrize("damage", [flip_a_bit, lambda path: path.unlink()])
@pytest.mark.parametrize(
    "pattern", ["values/*-2.zarr/c.*", "values/*-2.zarr/zarr.json", "rows/*-2.*"]
)
def test_damage_is_never_read_as_data(tmp_path, damage, pattern):
    results = store(tmp_path, [1, 2], [3])
    damage(next((tmp_path / "results" / KEY).glob(pattern)))
    with pytest.raises(MissingResults):
        results.values([row(1), row(3)])
    assert list(ResultSet(results.folder).index()) == [row(3)]


def test_overlapping_writers_lose_no_source(tmp_path):
    workspace = Workspace(tmp_path, create=True)
    first, second = StoredSetup(workspace), StoredSetup(workspace)
    for setup, url in ((first, "/a"), (second, "/b")):
        setup.value.sources.append(Place(url=url))
        setup.save()
    assert {place.url for place in StoredSetup(workspace).value.sources} == {"/a", "/b"}


def test_a_folder_with_other_files_does_not_become_a_workspace(tmp_path):
    (tmp_path / "thesis.txt").touch()
    with pytest.raises(LesionError, match="not a workspace"):
        Workspace(tmp_path, create=True)


def test_credentials_in_a_location_are_refused_unrepeated():
    with pytest.raises(LesionError) as error:
        absolute("s3://key:hunter2@bucket/images")
    assert "hunter2" not in str(error.value)


def test_packing_keeps_structure_and_refuses_objects():
    found = unpack(pack({"a": [np.arange(3), np.float32(2)], "b": "text"}))
    assert (found["a"][0].tolist(), found["a"][1], found["b"]) == ([0, 1, 2], 2, "text")
    with pytest.raises(ValueError, match="allow_pickle"):
        pack(np.array([object()]))
