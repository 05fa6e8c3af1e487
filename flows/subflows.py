"""Running a call as a Prefect flow, or as a subflow of the user's own."""

import functools
import sys
from collections.abc import Callable
from typing import Any


def in_flow_run() -> bool:
    """Whether the caller is a Prefect flow or task, whose server our flows must then use."""
    context: Any = sys.modules.get("prefect.context")
    return bool(context and (context.FlowRunContext.get() or context.TaskRunContext.get()))


def as_flow(name: str, workspace: str, function: Callable[[], Any], recipe: str = "") -> Any:
    """Call `function` as a Prefect flow, or as a subflow if one is running.

    Prefect stores a flow's parameters, so only two names are passed as such.
    """
    from prefect import flow

    from lesion_tasks import stages

    @flow(name=f"lesionflow-{name}", persist_result=False)
    def lesionflow(workspace: str, recipe: str) -> Any:
        with stages.logs_to_prefect():
            return function()

    return lesionflow(workspace, recipe)


def as_subflow(function: Callable[..., Any]) -> Callable[..., Any]:
    """Make a function run as a subflow when a Prefect flow calls it, and directly otherwise."""

    @functools.wraps(function)
    def call(*arguments: Any, **options: Any) -> Any:
        if not in_flow_run():
            return function(*arguments, **options)
        return as_flow(function.__name__, "", lambda: function(*arguments, **options))

    call.__module__ = "lesionflow"  # where pickle finds it
    return call
