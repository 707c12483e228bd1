"""The commands, and how their errors are shown."""

import dataclasses
import json
import os
import signal
import sys
import threading
import time
from contextlib import closing, suppress
from functools import partial
from itertools import islice
from pathlib import Path

import click

from mploader import __version__, arguments
from mploader.cli import demo as demo_pipeline
from mploader.cli import show as shown
from mploader.cli import target as targets
from mploader.cli import trace_report
from mploader.cli.output import json_output, progress_bar, show
from mploader.cli.profile import profile as run_profile
from mploader.cli.run import drain
from mploader.cli.state_files import read_job_state
from mploader.cli.top import watch
from mploader.cli.trace import trace as run_trace
from mploader.dataset.dataset import COMPRESSIONS, ON_CHANGE
from mploader.errors import Error, FunctionError
from mploader.graph.node import is_endless
from mploader.loader import Loader
from mploader.plan.explain import explain as explain_plan
from mploader.plan.repeated_work import repeated_work
from mploader.runtime.pool.autoscaler import parse_workers
from mploader.runtime.session import Session
from mploader.store import save as store_writing
from mploader.store.format.folder import Folder
from mploader.terminal import printable, without_secrets
from mploader.tools.profiling import tables
from mploader.tools.profiling.export import page
from mploader.tools.profiling.export import trace as trace_events
from mploader.tools.profiling.tables import duration, rate
from mploader.tools.sharing import control


def worker_count(text: str) -> int | str:
    try:
        count = parse_workers(text, "the worker count")
    except ValueError as error:
        raise click.UsageError(str(error)) from None
    return "auto" if count is None else count


def new_file(text: str) -> Path:
    """Checked before the work, which may take a while."""
    path = Path(text)
    if path.is_dir() or not os.access(path if path.exists() else path.parent, os.W_OK):
        raise click.UsageError(f"cannot write {text}; name a file in a folder that exists")
    return path


WORKERS_HELP = "A count, 0 for none, or auto."
workers_option = click.option("--workers", type=worker_count, metavar="N", help=WORKERS_HELP)
world_size_option = click.option(
    "--world-size", type=click.IntRange(1), metavar="N", help="As rank 0 of so many."
)
json_option = click.option("--json", "as_json", is_flag=True, help="Print one JSON document.")


@click.group(context_settings={"help_option_names": ["-h", "--help"]}, invoke_without_command=True)
@click.version_option(__version__)
@click.pass_context
def cli(context: click.Context) -> None:
    """Run, profile, trace and resize mploader pipelines.

    TARGET is file.py:name or module:name, naming a Dataset, a Loader or a function that returns
    one. It may also be the path or URL of data, hf://datasets/OWNER/NAME, or file.h5:array.
    """
    if context.invoked_subcommand is None:
        click.echo(context.get_help())


@cli.command()
@click.option("--workers", type=worker_count, metavar="N", default="2", help=WORKERS_HELP)
def demo(workers: int | str) -> None:
    """Turn the standard library's source files into token batches."""
    dataset = demo_pipeline.pipeline()
    show("The standard library's code and docstrings, mixed into masked token batches:\n")
    sessions = {count: Session.of(Loader(dataset, count, world_size=1)) for count in (0, workers)}
    runs = {count: drain(session) for count, session in sessions.items()}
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
@world_size_option
@json_option
def run(
    target: str,
    workers: int | str | None,
    epochs: int,
    limit: int | None,
    world_size: int | None,
    as_json: bool,
) -> None:
    """Read TARGET to its end; print throughput per worker and a digest."""
    with json_output(as_json) as emit:
        session = targets.load(target, workers, world_size)
        for text in repeated_work(session.pipeline.root) if world_size else ():
            click.echo(f"mploader: {text}", err=True)
        result = drain(session, epochs, limit)
        if as_json:
            emit(result)
        else:
            show(tables.stats_report(result), f"\ndigest {result['digest']}")


@cli.command()
@click.argument("target")
@world_size_option
def explain(target: str, world_size: int | None) -> None:
    """Show what runs in workers, and where splits are cut."""
    session = targets.load(target, None, world_size)
    click.echo(explain_plan(session.pipeline.root, session.engine.size.workers))


@cli.command("show")
@click.argument("target")
@click.option("--count", type=click.IntRange(1, 1000), default=3, metavar="N", help="Default: 3.")
@click.option("--html", type=new_file, metavar="FILE", help="Also write a page, with the media.")
def show_elements(target: str, count: int, html: Path | None) -> None:
    """Print the fields, shapes and values of the first elements."""
    with closing(targets.load(target, 0)) as session:
        elements = list(islice(session, count))
    for number, element in enumerate(elements):
        fields = tables.table(shown.HEADERS, shown.fields_of(element), left=(0, 1, 2, 3))
        show(f"Element {number}", fields, "")
    if not elements:
        show("The dataset is empty.")
    if html is not None:
        html.write_text(shown.page(target, elements, session.pipeline.given), encoding="utf-8")


@cli.command("trace")
@click.argument("target")
@click.option(
    "--state",
    metavar="PATH",
    help="A JSON file, or a folder of torch.distributed.checkpoint. PATH:KEY picks one of several.",
)
@click.option(
    "--skip", type=click.IntRange(0), default=0, metavar="N", help="Steps to pass over first."
)
@click.option("--steps", type=click.IntRange(1), default=1, metavar="N", help="Default: 1.")
@click.option(
    "--world-size", type=click.IntRange(1), metavar="N", help="Default: that of the state."
)
@json_option
@click.option("--html", type=new_file, metavar="FILE", help="Also write a page of whole documents.")
def trace_steps(
    target: str,
    state: str | None,
    skip: int,
    steps: int,
    world_size: int | None,
    as_json: bool,
    html: Path | None,
) -> None:
    """List the records that every rank of a job read in a step."""
    with json_output(as_json) as emit:
        saved = None if state is None else read_job_state(state)
        session, is_dataset = targets.load_to_trace(target)
        render = partial(trace_report.entry_of, as_json, html is not None)
        with closing(session):
            wanted = range(skip, skip + steps)
            result = run_trace(session, is_dataset, saved, world_size, wanted, render)
        if html is not None:
            title = target if state is None else f"{target}, from {state}"
            html.write_text(trace_report.page(title, result), encoding="utf-8")
        if as_json:
            emit(trace_report.data(result))
        else:
            click.echo("\n".join(trace_report.lines(result)))


@cli.command()
@click.argument("target")
@click.argument("path")
@workers_option
@click.option("--compression", type=click.Choice(COMPRESSIONS), help="Default: none.")
@click.option(
    "--on-change",
    type=click.Choice(ON_CHANGE),
    default="refuse",
    help="What to do with an unfinished store that other functions or data began. Default: refuse.",
)
def save(
    target: str, path: str, workers: int | str | None, compression: str | None, on_change: str
) -> None:
    """Write TARGET's elements to a store. Run again after a kill, it goes on."""
    with closing(targets.load(target, workers)) as session:
        root, choice = session.pipeline.whole, session.engine.size.choice
    settings, began = dataclasses.replace(session.settings, output=None), time.perf_counter()
    if is_endless(root) or not path:
        raise click.UsageError("name a folder for PATH, and a TARGET that ends: leave out repeat()")
    with progress_bar(root.cardinality if root.cardinality >= 0 else None) as update:
        count = store_writing.save(
            root, Folder.at(path, None), choice, settings, compression, on_change, update
        )
    took = duration(time.perf_counter() - began)
    advice = without_secrets(f"Read them with Dataset.load({path!r}).")
    click.echo(f"Saved {count:,} elements in {took}. {advice}")


def worker_counts(text: str) -> list[int]:
    counts = [worker_count(part) for part in text.split(",")]
    if "auto" in counts:
        raise click.UsageError("give --workers as counts, such as 0,2,4")
    return sorted(set(map(int, counts)))


def amount(text: str) -> float:
    return arguments.amount("it", float(text))


@cli.command()
@click.argument("target")
@click.option(
    "--workers", type=worker_counts, metavar="N,N", help="Default: 0,1,2,4,... while it helps."
)
@click.option(
    "--step-ms", type=amount, default="0", metavar="MS", help="Stands in for a training step."
)
@click.option(
    "--seconds", type=amount, default="2", metavar="S", help="For each count. Default: 2."
)
@world_size_option
@json_option
@click.option("--html", type=new_file, metavar="FILE", help="Write a self-contained page.")
@click.option("--trace", type=new_file, metavar="FILE", help="Write a trace for Perfetto.")
def profile(
    target: str,
    workers: list[int] | None,
    step_ms: float,
    seconds: float,
    world_size: int | None,
    as_json: bool,
    html: Path | None,
    trace: Path | None,
) -> None:
    """Compare worker counts, and name the bottleneck."""
    with json_output(as_json) as emit:
        loader = targets.load_to_profile(target, world_size)
        result = run_profile(loader, workers, seconds, step_ms / 1000)
        if html is not None:
            html.write_text(page(f"mploader profile {target}", result), encoding="utf-8")
        if trace is not None:
            trace.write_text(json.dumps(trace_events(result["runs"])), encoding="utf-8")
        for each in result["runs"]:
            del each["timeline"], each["began"]
        if as_json:
            emit(result)
        else:
            show(tables.profile_report(result))


@cli.command("exec", context_settings={"allow_interspersed_args": False})
@click.option("--workers", type=worker_count, metavar="N", required=True, help=WORKERS_HELP)
@click.argument("command", nargs=-1, required=True)
def execute(workers: int | str, command: tuple[str, ...]) -> None:
    """Run COMMAND with MPLOADER_WORKERS set."""
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        # Python ignores these, and COMMAND would inherit that.
        signal.signal(number, signal.SIG_DFL)
    try:
        os.execvpe(command[0], command, os.environ | {"MPLOADER_WORKERS": str(workers)})
    except (OSError, ValueError) as error:
        raise click.UsageError(f"cannot run {command[0]}: {error}; check the command") from None


@cli.command()
@click.argument("pid", type=int, required=False)
@click.option("--once", is_flag=True, help="Print one table and exit, as when piped.")
def top(pid: int | None, once: bool) -> None:
    """Watch the loaders of a running job, or of all of yours."""
    watch(pid, once)


@cli.command(context_settings={"ignore_unknown_options": True})
@click.argument("pid", type=int)
@click.argument("workers", type=worker_count, metavar="N")
@click.option("--name", help="Only the loaders with this name.")
def resize(pid: int, workers: int | str, name: str | None) -> None:
    """Set the worker count of a running job's loaders."""
    loaders = control.ask(pid, resize=workers, name=name)
    if not loaders:
        raise click.ClickException(f"process {pid} has no loader called {name}; see `mploader top`")
    click.echo(
        f"Resized {len(loaders)} loader{'s' * (len(loaders) > 1)} of process {pid} to {workers}."
    )


@cli.command()
@click.argument("target")
@click.option("--name", required=True, help="What consumers pass to mploader.connect.")
@workers_option
def serve(target: str, name: str, workers: int | str | None) -> None:
    """Share TARGET by name, until interrupted."""
    with closing(targets.load(target, workers)) as session:
        session.serve(name)
        signal.signal(signal.SIGTERM, signal.default_int_handler)
        with suppress(KeyboardInterrupt):
            click.echo(f"Serving; draw from it with mploader.connect({name!r}). Ctrl-C stops it.")
            threading.Event().wait()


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
