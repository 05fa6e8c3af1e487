"""The prediction of each system for each held-out image, from which the figures follow."""

from collections.abc import Mapping

import pandas as pd

from lesion_core.catalog.csv_out import csv_bytes
from lesion_core.evaluation.assessment import Answers, has_details
from lesion_core.learning.decision import Answer

ALONE, INFORMED, PAPER = "predictions", "predictions-with-details", "predictions-paper-protocol"
_OWN = (
    "file",
    "content",
    "image",
    "system",
    "label",
    "prediction",
    "group",
    "refer",
    "fold",
    "chosen",
)


def probability_column(name: str) -> str:
    return f"p_{name}" if name in _OWN else name


def predictions_of(
    rows: pd.DataFrame, classes: list[str], answers: Mapping[str, Answers], file: str = ALONE
) -> pd.DataFrame:
    """A row for each system and image. `file` names the CSV that the row belongs in."""
    names = list(map(probability_column, classes))

    def table(file: str, system: str, answer: Answer) -> pd.DataFrame:
        columns = {"file": file, "content": rows["content"], "system": system}
        columns |= {"label": rows["label"], "prediction": [classes[n] for n in answer.decisions]}
        columns |= dict(zip(names, answer.probabilities.T, strict=True))
        columns |= {name: rows[name] for name in ("group", "fold") if name in rows}
        return pd.DataFrame(columns | ({} if answer.refer is None else {"refer": answer.refer}))

    tables = [table(file, system, own.alone) for system, own in answers.items()]
    if file == ALONE and has_details(rows):
        tables += [table(INFORMED, system, own.informed) for system, own in answers.items()]
    return pd.concat(tables, ignore_index=True)


def csv_files(predictions: pd.DataFrame, rows: pd.DataFrame) -> dict[str, bytes]:
    """The files by name. `rows` give the id that each picture now has under its label."""
    ids = rows.drop_duplicates(["content", "label"])[["image", "content", "label"]]
    named = predictions.merge(ids, how="left", on=["content", "label"])
    columns = ["image", *predictions.columns.drop(["file", "content"])]
    return {
        f"{file}.csv": csv_bytes({name: part[name].tolist() for name in columns})
        for file, part in named.groupby("file")
    }
