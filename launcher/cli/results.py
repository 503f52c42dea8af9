"""The commands for what runs have produced."""

import json
import sys
from pathlib import Path
from typing import Annotated

from typer import Argument, Option, Typer, confirm

from launcher.cli.options import Best, Highest, Lowest, mode_of
from launcher.cli.text import command, plural, short_path, table, warn
from launcher.errors import UserError
from launcher.runs.disk import bytes_freed_by, bytes_in, size
from launcher.runs.finding import gather_runs

app = Typer()

Runs = Annotated[list[str], Argument(metavar="RUN|SWEEP ...", help="Runs, sweeps, or folders of them.")]
By = Annotated[
    str | None, Option(metavar="KEY", help="The result to order by. Default: checkpoint.best, --prune, or a loss.")
]


@app.command()
def compare(
    runs: Runs,
    by: By = None,
    highest: Highest = False,
    lowest: Lowest = False,
    seeds: Annotated[bool, Option("--seeds", help="Join the runs that differ only in their seed.")] = False,
    as_json: Annotated[bool, Option("--json", help="Print JSON: a list, best first.")] = False,
    as_csv: Annotated[bool, Option("--csv", help="Print CSV.")] = False,
) -> None:
    """Show runs best first, with the settings that differ, their best result and their cost."""
    from launcher.actions import comparing
    from launcher.cli import comparison

    if as_json and as_csv:
        raise UserError("--json and --csv each replace the table. Give one of them.")
    found = comparing.compare(gather_runs(runs), by, mode_of(highest, lowest))
    if as_json:
        print(json.dumps(comparison.as_records(found, seeds), indent=2))
    elif as_csv:
        print(comparison.as_csv(comparison.as_records(found, seeds)), end="")
    else:
        print(comparison.as_table(found, seeds))
    for warning in comparison.warnings(found):
        warn(warning)


@app.command()
def report(
    runs: Runs,
    out: Annotated[Path | None, Option(help="Default: report.html in the run or the sweep; for several, here.")] = None,
    by: By = None,
    highest: Highest = False,
    lowest: Lowest = False,
) -> None:
    """Write one HTML page: a run's curves, previews, attempts and time, or the curves of several together."""
    from launcher.actions import comparing
    from launcher.report.page import default_file, write_report

    found = comparing.compare(gather_runs(runs), by, mode_of(highest, lowest))
    write_report(found, out := out or default_file(runs))
    print(out)


@app.command()
def export(
    run: Annotated[str, Argument(metavar="RUN|CHECKPOINT")],
    out: Annotated[
        Path | None, Option(help="The file: safetensors if its name ends so. Default: weights.pt, or pretrained/.")
    ] = None,
    module: Annotated[str | None, Option(help="Only this submodule or Session's object, under its own keys.")] = None,
    pretrained: Annotated[bool, Option("--pretrained", help="Write a folder for from_pretrained().")] = False,
    best: Best = False,
) -> None:
    """Write the weights alone, as a plain state dict."""
    from launcher.actions import comparing

    checkpoint = comparing.best_checkpoint(run) if best else None
    from launcher.job.weights.export import export_pretrained, export_weights

    out = out or Path("pretrained" if pretrained else "weights.pt")
    step = (export_pretrained if pretrained else export_weights)(checkpoint or run, out, module)
    source = f" of {short_path(checkpoint.parents[1])}" if checkpoint else ""
    which = f"that the script{source} ended with" if step is None else f"of step {step}{source}"
    print(f"Wrote the weights {which} to {out}.")


@app.command()
def clean(
    runs: Runs,
    yes: Annotated[bool, Option("--yes", "-y", help="Remove without asking.")] = False,
    dry_run: Annotated[bool, Option("--dry-run", help="Only show what would be removed.")] = False,
) -> None:
    """Remove the old checkpoints of finished runs. The best and the last stay. It shows them first, and asks."""
    from launcher.actions import cleaning

    plans = cleaning.plan_cleaning(gather_runs(runs))
    for plan in plans:
        folder = plan.status.run.path
        if plan.why_not:
            print(f"{short_path(folder)} is left alone: {plan.why_not}.")
        elif plan.remove:
            actions = [*(("  remove", path) for path in plan.remove), *(("  keep", path) for path in plan.keep)]
            print(short_path(folder))
            print(table([(action, path.relative_to(folder), size(bytes_in(path))) for action, path in actions]))
    if not (plans := [plan for plan in plans if plan.remove]):
        print("There is nothing to remove.")
        return
    freed = size(bytes_freed_by(path for plan in plans for path in plan.remove))
    print(f"That frees {freed} in {plural(len(plans), 'run')}.", flush=True)
    if dry_run or not (yes or (sys.stdin.isatty() and confirm("Remove them?"))):
        print(f"Nothing was removed. To do it: {command('clean', Path(runs[0]), *runs[1:], '--yes')}")
        return
    for plan in plans:
        if not cleaning.clean(plan):
            warn(f"{short_path(plan.status.run.path)} is left alone: it has been resumed meanwhile.")
    print("Done.")
