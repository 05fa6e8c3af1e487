"""Overruling a join that the pictures made."""

from typing import Any

from lesion_core.catalog.identity import with_groups
from lesion_core.catalog.pairing import all_alignments
from lesion_core.catalog.vocabulary import match_key
from lesion_core.errors import LesionError
from lesion_core.pipeline.upkeep.migrate import migrate
from lesion_core.store.locations import Location, absolute
from lesion_core.store.workspace import Workspace
from lesion_core.use.grouping import Pictures, gallery_of
from lesion_core.use.snapshot import Snapshot

_MOST_COMPARED = 200


def separate(location: Location, first: str, second: str, undo: bool = False) -> dict[str, Any]:
    """No chain of pictures joins the two from now on, whatever images are added."""
    workspace = Workspace(location)
    with workspace.exclusive():
        snapshot = Snapshot.read(workspace)
        images, setup = with_groups(snapshot.catalog().images), snapshot.collection.setup
        keys, rows = images["image"].map(match_key), []
        for name in (first, second):
            found = images[(keys == match_key(name)) | (images["url"] == absolute(name))]
            if found["content"].nunique() != 1:
                problem = "is not an image" if found.empty else "names several images"
                raise LesionError(f"{name} {problem} of {workspace.url}. Give the file's path.")
            rows.append(found.iloc[0])
        one, other = sorted(row["content"] for row in rows)
        if undo and (one, other) not in setup.apart:
            raise LesionError(f"{first} and {second} have not been separated.")
        if not undo and rows[0]["group"] == rows[1]["group"]:
            raise LesionError(
                f"{first} and {second} are joined by an id, a name or their bytes, and not by "
                "their pictures. Change the table or the files."
            )
        apart = set(setup.apart)
        setup.apart = sorted(apart - {(one, other)} if undo else apart | {(one, other)})
        migrate(workspace, snapshot.collection.listing.files)
        if not undo:
            _complete_joins(snapshot, one)
        snapshot.collection.stored.save()
    return {"separated": len(setup.apart)}


def _complete_joins(snapshot: Snapshot, content: str) -> None:
    """Align all pairs of its group, so that copies hold together when a join is cut."""
    pictures = Pictures(snapshot)
    rows = with_groups(snapshot.catalog().images, pictures.stored.joins)
    members = rows["content"][rows["group"].isin(rows["group"][rows["content"] == content])]
    if facts := {c: pictures.facts[c] for c in members[:_MOST_COMPARED] if c in pictures.facts}:
        pictures.stored.add({}, all_alignments(gallery_of(snapshot.workspace, facts, None)))
        pictures.stored.save()
