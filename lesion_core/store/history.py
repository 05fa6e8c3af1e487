"""Which models a workspace has trained, and which of them is the current one."""

import json
from datetime import UTC, datetime
from typing import Any

from lesion_core.errors import LesionError
from lesion_core.store.folder import Folder
from lesion_core.store.layout import CARD
from lesion_core.store.workspace import Workspace


def now() -> str:
    return datetime.now(UTC).isoformat(timespec="seconds")


class History:
    """The log of each model's action: "promoted", "held back" or "restored"."""

    def __init__(self, workspace: Workspace) -> None:
        self.workspace = workspace
        self.document = workspace.state("history", replicated=True)
        merged = {
            (event["number"], event["model"]): event
            for data in self.document.versions()
            for event in json.loads(data)
        }
        # Oldest first, each with number, time, model, action and reason.
        self.events: list[dict[str, Any]] = [merged[key] for key in sorted(merged)]

    @property
    def current(self) -> str | None:
        return self._last("promoted", "restored")

    @property
    def newest(self) -> str | None:
        return self._last("promoted", "held back")

    def current_folder(self) -> Folder:
        if self.current is None:
            raise LesionError(
                f"{self.workspace.url} has no model yet. Train one with `lesion run --labels CSV`."
            )
        return self.workspace.models / self.current

    def add(
        self, model: str, action: str, reason: str = "", figure: dict[str, Any] | None = None
    ) -> None:
        """`figure` is the balanced accuracy that the current model has on being scored again."""
        event: dict[str, Any] = {"time": now(), "model": model, "action": action, "reason": reason}
        if figure:
            event["scored_again"] = {"model": self.current, "balanced_accuracy": figure}
        self.events.append({"number": len(self.events) + 1} | event)
        self.document.replace_json(self.events)

    def restore(self, model: str | None = None) -> str:
        """Make a model current again: by default, the one that was before the current one."""
        served = [event["model"] for event in self.events if event["action"] != "held back"]
        earlier = [name for name in served if name != self.current]
        if model is None and not earlier:
            raise LesionError(f"{self.workspace.url} has no earlier model, so nothing was changed.")
        model = earlier[-1] if model is None else model
        models = self.workspace.models
        if model not in (names := [n for n in models.names() if models.exists(f"{n}/{CARD}")]):
            raise LesionError(f"There is no model {model!r}. Allowed: {', '.join(names)}")
        self.add(model, "restored")
        return model

    def _last(self, *actions: str) -> str | None:
        return next((e["model"] for e in reversed(self.events) if e["action"] in actions), None)
