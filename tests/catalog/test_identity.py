import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from lesion_core.catalog.identity import (
    assign_roles,
    check_split,
    gave_way,
    joins_in_force,
    with_groups,
)
from lesion_core.catalog.picture_joins import Join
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


def catalog(names, lesions=""):
    links = [(f"lesion:{n}",) * (n != "-") for n in lesions or "-" * len(names)]
    return pd.DataFrame(
        {"image": list(names), "content": list(names), "links": links, "label": "A"}
    )


def groups(images, joins, apart=()):
    rows = with_groups(images, joins_in_force(images, joins, apart))
    return sorted(rows.groupby("group")["image"].sum())


def test_an_id_across_a_users_split_names_the_images():
    images = catalog("ab", "11").assign(split=["train", "test"])
    with pytest.raises(LesionError, match=r"a \(train\) and b \(test\)"):
        check_split(images, images["split"] != "")


def test_a_picture_across_a_users_split_leaves_the_test_side():
    rows = table([(0, 0, 0), (1, 0, 0), (2, 2, 2)], ["train", "test", "test"])
    rows["role"] = assign_roles(rows, Split(), {})
    assert gave_way(rows).tolist() == [False, True, False]


def test_likeness_yields_to_ids_and_an_alignment_does_not():
    joins = [Join("a", "b", "alike", 9), Join("c", "d", "aligned", 0.3), Join("d", "e", "alike", 9)]
    assert groups(catalog("abcde", "1234-"), joins) == ["a", "b", "cde"]
    assert groups(catalog("abcde", "1234-").assign(label=[*"AAAA", ""]), joins)[2:] == ["cd", "e"]


def test_images_are_joined_through_one_that_was_deleted():
    joins = [Join("a", "x", "copy", 1), Join("b", "x", "copy", 1)]
    assert groups(catalog("abc"), joins) == ["ab", "c"]


pairs = st.lists(
    st.sets(st.sampled_from("abcdefgh"), min_size=2, max_size=2).map(sorted).map(tuple)
)


@given(pairs, pairs)
def test_no_chain_joins_what_the_user_has_separated_and_nothing_else_is_cut(joined, apart):
    joins = [Join(*pair, "aligned", number) for number, pair in enumerate(joined)]
    group_of = {name: g for g in groups(catalog("abcdefgh"), joins, apart) for name in g}
    barred = [{group_of[a], group_of[b]} for a, b in apart]
    assert all(len(ends) == 2 for ends in barred)
    assert all(len(ends := {group_of[a], group_of[b]}) == 1 or ends in barred for a, b in joined)


def test_a_few_test_rows_of_the_users_leave_the_earlier_test_lesions_alone():
    rows = table([(n, n, n) for n in range(20)], ["test"] + [""] * 19)
    assert assign_roles(rows, Split(), {"l5": "test", "l6": "test"})[5:7] == ["test", "test"]


def test_without_test_rows_the_users_training_lesions_lend_some():
    roles = assign_roles(
        table([(n, n, n) for n in range(50)], ["train"] * 44 + ["validation"] * 6), Split(), {}
    )
    assert (set(roles[:44]), set(roles[44:])) == ({"train", "test"}, {"validation"})
