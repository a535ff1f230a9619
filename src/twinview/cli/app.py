"""The `twinview` application and its entry point.

Each command is a function that declares its arguments and help text, and calls the Python function of the same name.
No module of `cli` imports torch before that call, so help and usage errors appear at once.
"""

import io
import os
import signal
import sys
from collections.abc import Callable, Sequence
from inspect import Parameter as SignatureParameter

from cyclopts import App, Parameter

import twinview
from twinview.cli import curation_commands, inference_commands, training_commands, utility_commands
from twinview.cli.output import is_main_process
from twinview.errors import TwinviewError, use_command_line_syntax
from twinview.utils.logging import logger
from twinview.utils.text import escape_control_characters

# Shells report a process that a signal ended as 128 plus the signal's number.
INTERRUPTED_EXIT_STATUS = 128 + signal.SIGINT
# `twinview --help` lists the commands in this order, which is that of the usual workflow.
COMMANDS: tuple[Callable[..., None], ...] = (
    utility_commands.demo,
    utility_commands.preview,
    utility_commands.convert,
    training_commands.adapt,
    training_commands.pretrain,
    inference_commands.evaluate,
    utility_commands.report,
    curation_commands.pick,
    training_commands.finetune,
    inference_commands.predict,
    curation_commands.anomalies,
    curation_commands.cluster,
    curation_commands.audit,
    inference_commands.embed,
    curation_commands.search,
    curation_commands.duplicates,
    training_commands.distill,
    inference_commands.export,
    training_commands.study,
    utility_commands.cache,
)


def build_app() -> App:
    """Build the cyclopts application with all commands registered."""
    app = App(
        name="twinview",
        help=twinview.__doc__,
        version=twinview.__version__,
        default_parameter=Parameter(negative_iterable=()),
    )
    for index, command in enumerate(COMMANDS):
        app.command(command, sort_key=index)
    return app


def main(arguments: Sequence[str] | None = None) -> None:
    """Run one command. After a user error, print its message and exit with status 1.

    Args:
        arguments: The command and its arguments; `sys.argv[1:]` if None.
    """
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # File names need not fit the terminal's encoding.
    try:
        _run_command(arguments)
    except TwinviewError as error:
        if _should_report(error):
            print(f"Error: {escape_control_characters(str(error))}", file=sys.stderr)
        sys.exit(1)
    except KeyboardInterrupt:
        sys.exit(INTERRUPTED_EXIT_STATUS)
    except BrokenPipeError:
        # The reader has closed the pipe, as `head` does. Without this, flushing stdout at exit would fail again.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def _run_command(arguments: Sequence[str] | None) -> None:
    command, bound_arguments, _ = build_app().parse_args(arguments, print_error=True, exit_on_error=True)
    if command in COMMANDS:  # Otherwise it prints the help or the version.
        _configure_process()
    positional_names = [
        name
        for name, parameter in bound_arguments.signature.parameters.items()
        if parameter.kind is not SignatureParameter.KEYWORD_ONLY
    ]
    with use_command_line_syntax(positional_names):
        command(*bound_arguments.args, **bound_arguments.kwargs)


def _configure_process() -> None:
    """Apply the process-wide settings that a library call must not change."""
    twinview.configure_runtime()
    if is_main_process():
        twinview.show_progress()
    else:
        logger.disabled = True


def _should_report(error: TwinviewError) -> bool:
    if error.should_report is not None:
        return error.should_report
    # An error from before the processes connect may occur on one node only, so each node reports its errors.
    return os.environ.get("LOCAL_RANK", "0") == "0"
