"""The commands, and how their errors are shown."""

from __future__ import annotations

import sys

import click

from mploader.cli import demo as demo_pipeline
from mploader.cli import target as targets
from mploader.cli.drain import drain
from mploader.cli.output import json_output, show
from mploader.coordinator.sizing import parse_workers
from mploader.core.errors import Error, FunctionError
from mploader.core.text import printable
from mploader.loader import Loader
from mploader.profiling import tables
from mploader.profiling.units import duration, rate


def worker_count(text: str) -> int | str:
    try:
        count = parse_workers(text, "the worker count")
    except ValueError as error:
        raise click.UsageError(str(error)) from None
    return "auto" if count is None else count


WORKERS_HELP = "A count, 0 for none, or auto."
workers_option = click.option("--workers", type=worker_count, metavar="N", help=WORKERS_HELP)
json_option = click.option("--json", "as_json", is_flag=True, help="Print one JSON document.")


@click.group(context_settings={"help_option_names": ["-h", "--help"]}, invoke_without_command=True)
@click.version_option(package_name="mploader")
@click.pass_context
def cli(context: click.Context) -> None:
    """Run, profile and resize mploader pipelines.

    TARGET is file.py:name or module:name, naming a Dataset, a Loader or a function that returns
    one.
    """
    if context.invoked_subcommand is None:
        click.echo(context.get_help())


@cli.command()
@click.option("--workers", type=worker_count, metavar="N", default="2", help=WORKERS_HELP)
def demo(workers: int | str) -> None:
    """Turn the standard library's source files into token batches."""
    dataset = demo_pipeline.pipeline()
    show("The standard library's code and docstrings, mixed into masked token batches:\n")
    runs = {count: drain(Loader(dataset, count)) for count in dict.fromkeys([0, workers])}
    rows = [
        [
            count,
            f"{run['elements']:,}",
            duration(run["seconds"]),
            rate(run["elements_per_second"]),
            run["digest"][:32],
        ]
        for count, run in runs.items()
    ]
    if runs[workers]["workers"]:
        show(tables.worker_table(runs[workers]["workers"]), "")
    show(tables.table(["workers", "batches", "time", "per s", "digest"], rows, left=(0, 4)))
    if len({run["digest"] for run in runs.values()}) > 1:
        raise click.ClickException("the digests differ, which is a bug in mploader")
    if len(runs) > 1:
        show("\nThe digest is the same with and without workers.")


@cli.command()
@click.argument("target")
@workers_option
@click.option("--epochs", type=click.IntRange(1), default=1, metavar="N", help="Default: 1.")
@click.option("--limit", type=click.IntRange(0), metavar="N", help="Stop each epoch after N.")
@json_option
def run(
    target: str, workers: int | str | None, epochs: int, limit: int | None, as_json: bool
) -> None:
    """Read TARGET to its end; print throughput per worker and a digest."""
    with json_output(as_json) as emit:
        result = drain(targets.load(target, workers), epochs, limit)
        if as_json:
            emit(result)
        else:
            show(tables.stats_report(result), f"\ndigest {result['digest']}")


def main() -> None:
    """A mistake in the command gets one line. An error in the user's code gets its traceback."""
    try:
        cli.main(prog_name="mploader", standalone_mode=False)
    except click.ClickException as error:
        advice = "" if type(error) in (click.UsageError, click.ClickException) else " See --help."
        click.echo(f"mploader: {printable(error.format_message())}{advice}", err=True)
        sys.exit(error.exit_code)
    except click.Abort:
        sys.exit(130)
    except Error as error:
        if isinstance(error, FunctionError):
            raise
        lines = [*str(error).splitlines(), *getattr(error, "__notes__", ())]
        click.echo("mploader: " + "\n".join(map(printable, lines)), err=True)
        sys.exit(1)
