"""The `lesion` command. Heavy imports wait inside the commands that need them."""

import atexit
import gc
import json
import logging
import os
import signal
import sys
from typing import Annotated, Any

import typer

from lesion_core import __version__
from lesion_core.errors import describe
from lesion_core.machine.processes import collect_less_often
from lesionflow.cli import building, starting, upkeep, using

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
_COMMANDS: dict[str, list[Any]] = {
    "Start": [building.demo, starting.download, starting.recipes, starting.doctor],
    "Build": [building.run, building.extract, building.train, building.crossval, building.serve],
    "Use": [using.predict, using.evaluate, using.segment, using.export],
    "Look after": [
        upkeep.status,
        upkeep.verify,
        upkeep.gc,
        upkeep.forget,
        upkeep.separate,
        upkeep.restore,
    ],
}
for _panel, _commands in _COMMANDS.items():
    for _command in _commands:
        app.command(rich_help_panel=_panel)(_command)


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"lesionflow {__version__}")
        raise typer.Exit


@app.callback()
def _top(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    """Dermoscopy images to features, classifiers and figures that hold on new lesions.

    For research: this is not a medical device.
    """


class _Stderr(logging.Handler):
    """Looks standard error up for each line, since a progress bar stands in for it."""

    def emit(self, record: logging.LogRecord) -> None:
        print(record.getMessage(), file=sys.stderr)


def main() -> None:
    collect_less_often()
    atexit.register(gc.freeze)  # nor need it visit them all once more on the way out
    # Prefect would print each stage's states, and a traceback for every error.
    os.environ.setdefault("PREFECT_LOGGING_HANDLERS_CONSOLE_LEVEL", "CRITICAL")
    os.environ.setdefault("PREFECT_INTERNAL_LOGGING_LEVEL", "CRITICAL")
    os.environ.setdefault("HF_HUB_VERBOSITY", "error")
    for name in ("lesion_core", "lesion_flows", "lesion_tasks"):
        logger = logging.getLogger(name)
        logger.addHandler(_Stderr())
        logger.setLevel(logging.INFO)
        logger.propagate = False
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        app(prog_name="lesion")
    except Exception as error:
        if os.environ.get("LESION_DEBUG"):
            raise
        message = describe(error)
        if "--json" in sys.argv:
            print(json.dumps({"error": message}))
        sys.exit(f"Error: {message}")
