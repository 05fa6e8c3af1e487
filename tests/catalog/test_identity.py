import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from lesion_core.catalog.identity import assign_roles
from lesion_core.errors import LesionError
from lesion_core.recipes.schema import Split


def table(lesions, split=None):
    """`lesions` is (image, lesion, group) numbers."""
    return pd.DataFrame(
        {
            "image": [f"i{image}" for image, _, _ in lesions],
            "group_keys": [(f"i{image}", f"l{lesion}") for image, lesion, _ in lesions],
            "label": ["AB"[lesion % 2] for _, lesion, _ in lesions],
            "group": [f"g{group}" for _, _, group in lesions],
            "split": split or "",
        }
    )


def test_shares_hold_in_every_class():
    rows = table([(n, n, n) for n in range(400)])
    counts = pd.crosstab(rows["label"], pd.Series(assign_roles(rows, Split(), {})))
    assert counts[["train", "validation", "test"]].to_numpy().tolist() == [[140, 20, 40]] * 2


@given(st.lists(st.tuples(st.sets(st.integers(0, 89), min_size=1), st.integers(1, 4)), max_size=6))
def test_no_history_moves_a_training_lesion_out_or_splits_a_group(history):
    """Images come and go, and new links merge groups."""
    ledger, trained = {}, set()
    for present, merged in history:
        rows = table([(n, n // 3, n // 3 // merged) for n in sorted(present)])
        rows["role"] = assign_roles(rows, Split(), ledger)
        assert (rows.groupby("group")["role"].nunique() == 1).all()
        lesions = rows["group_keys"].str[1]
        assert set(rows["role"][lesions.isin(trained)]) <= {"train"}
        trained |= set(lesions[rows["role"] == "train"])
        ledger |= {
            key: role
            for keys, role in zip(rows["group_keys"], rows["role"], strict=True)
            for key in keys
        }


def test_a_users_split_is_kept_and_lends_some_training_lesions_to_validation():
    rows = table([(n, n, n) for n in range(50)], ["train"] * 40 + ["test"] * 6 + [""] * 4)
    roles = assign_roles(rows, Split(), {"l0": "test", "l41": "train"})
    assert set(roles[:40] + roles[46:]) == {"train", "validation"}
    assert roles[40:46] == ["test"] * 6


def test_a_group_across_a_users_split_names_the_images():
    with pytest.raises(LesionError, match=r"i0 \(train\) and i1 \(test\)"):
        assign_roles(table([(0, 0, 0), (1, 0, 0)], ["train", "test"]), Split(), {})


def test_a_few_test_rows_of_the_users_leave_the_earlier_test_lesions_alone():
    rows = table([(n, n, n) for n in range(20)], ["test"] + [""] * 19)
    assert assign_roles(rows, Split(), {"l5": "test", "l6": "test"})[5:7] == ["test", "test"]


def test_without_test_rows_the_users_training_lesions_lend_some():
    roles = assign_roles(
        table([(n, n, n) for n in range(50)], ["train"] * 44 + ["validation"] * 6), Split(), {}
    )
    assert (set(roles[:44]), set(roles[44:])) == ({"train", "test"}, {"validation"})
