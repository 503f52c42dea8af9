"""The `occupancy-flow` commands. Each imports its work when it runs, so that `--help` does not wait for torch."""

import json
import logging
import sys
from pathlib import Path
from typing import Annotated, Any

import typer
from rich import box
from rich.console import Console
from rich.table import Table

from jobs.occupancy_flow.challenge.submission import Method
from jobs.occupancy_flow.data.detect import open_source
from jobs.occupancy_flow.task import TaskConfig, task_config
from jobs.occupancy_flow.womd.files import read_scenario_ids
from launcher import UserError

app = typer.Typer(
    help="Occupancy flow on the Waymo Open Motion Dataset, from raw records to a leaderboard submission.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
)

Sources = Annotated[
    list[str],
    typer.Argument(metavar="SRC", help="Record files, folders, globs or name@1000; a prepared or .npz folder."),
]
Ids = Annotated[Path | None, typer.Option(help="Only the scenes in this list of scenario ids, one on each line.")]
Task = Annotated[
    str | None,
    typer.Option(help="OccupancyFlowTaskConfig text, or a file of it.", show_default="the data's, or the challenge's"),
]
Workers = Annotated[
    int | None,
    typer.Option(min=1, help="How many shards to work on at once.", show_default="all cores, or slurm.max_parallel"),
]
Cluster = Annotated[str | None, typer.Option(help="Run as a SLURM array with this cluster profile (a name or a file).")]


def _about(text: str, *names: str) -> Any:
    return typer.Option(*names, help=text, rich_help_panel="For the leaderboard")


def _task(text: str | None) -> TaskConfig | None:
    if text is None:
        return None
    if ":" in text or not text.strip():
        return task_config(text)
    try:
        return task_config(Path(text).read_text(encoding="utf-8-sig"))
    except UnicodeDecodeError:
        raise UserError(f"--task {text} is not UTF-8 text. Save the file as UTF-8.") from None
    except OSError:
        raise UserError(f"--task {text} is neither a readable file nor text such as 'num_waypoints: 8'.") from None


@app.command()
def prepare(
    sources: Sources,
    out: Annotated[Path, typer.Option(help="The folder to write. Give it again to continue after an interruption.")],
    task: Task = None,
    ids: Ids = None,
    skip_bad: Annotated[bool, typer.Option("--skip-bad", help="Leave damaged records out, and count them.")] = False,
    workers: Workers = None,
    cluster: Cluster = None,
) -> None:
    """Rasterise scenes once, into a compressed cache to train on."""
    from jobs.occupancy_flow.data import prepare as work

    source = open_source(sources)
    config, listed = _task(task) or source.config or TaskConfig(), read_scenario_ids(ids)
    index = work.prepare(
        source, out.absolute(), config, ids=listed, skip_bad=skip_bad, workers=workers, cluster=cluster
    )
    print(f"Prepared {len(index.places):,} scenes in {out}. Bad records skipped: {len(index.skipped):,}.")


@app.command()
def predict(
    run: Annotated[str, typer.Argument(metavar="RUN", help="A run directory, its name under runs/, or a checkpoint.")],
    sources: Sources,
    out: Annotated[Path, typer.Option(help="The .tar.gz file to write.")],
    ids: Ids = None,
    workers: Workers = None,
    cluster: Cluster = None,
    gpus: Annotated[
        int | None,
        typer.Option(
            min=0, help="GPUs to use here, or for each task of an array.", show_default="all here; 0 for a task"
        ),
    ] = None,
    account_name: Annotated[str, _about("The e-mail address of your Waymo account.")] = "",
    method_name: Annotated[str, _about("The entry's name. By default, that of the model's class.")] = "",
    author: Annotated[list[str] | None, _about("An author's name. Repeat it for each.")] = None,
    affiliation: Annotated[str, _about("Your institution.")] = "",
    description: Annotated[str, _about("The method, in a few sentences.")] = "",
    method_link: Annotated[str, _about("The address of a paper or of code.")] = "",
    uses_lidar: Annotated[bool, _about("Disclose the use of lidar data.", "--uses-lidar")] = False,
    uses_camera: Annotated[bool, _about("Disclose the use of camera data.", "--uses-camera")] = False,
    public_model: Annotated[list[str] | None, _about("Disclose a pretrained public model. Repeat it for each.")] = None,
) -> None:
    """Write a run's predictions as a challenge submission."""
    from jobs.occupancy_flow.challenge import predict as work

    method = Method(
        account_name=account_name,
        unique_method_name=method_name,
        authors=author or (),
        affiliation=affiliation,
        description=description,
        method_link=method_link,
        uses_lidar_data=uses_lidar,
        uses_camera_data=uses_camera,
        public_model_names=public_model or (),
    )
    source, listed = open_source(sources), read_scenario_ids(ids)
    scenes = work.predict(run, source, out.absolute(), method, ids=listed, workers=workers, cluster=cluster, gpus=gpus)
    print(f"Wrote {scenes:,} scenes to {out}.")


@app.command()
def score(
    submission: Annotated[Path, typer.Argument(metavar="SUBMISSION", help="A .tar.gz, or one of the shards in it.")],
    sources: Sources,
    ids: Ids = None,
    task: Task = None,
    workers: Workers = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON instead of a table.")] = False,
) -> None:
    """Print the seven official metrics of a submission, overall and for each waypoint."""
    from jobs.occupancy_flow.challenge.scoring import score_submission

    source = open_source(sources)
    config = _task(task) or source.config or TaskConfig()
    result = score_submission(submission, source, config, read_scenario_ids(ids), workers)
    if as_json:
        print(json.dumps(result, indent=2))
        return
    headers = [
        "Observed\nAUC",
        "Observed\nIoU",
        "Occluded\nAUC",
        "Occluded\nIoU",
        "Flow\nEPE",
        "Warped\nAUC",
        "Warped\nIoU",
    ]
    table = Table(
        "Waypoint", *headers, title=f"{result['scenes']:,} scenes", box=box.SIMPLE_HEAD, collapse_padding=True
    )
    for name, metrics in [*enumerate(result["waypoints"], 1), ("overall", result["overall"])]:
        table.add_row(
            str(name), *(f"{value:.4f}" for value in metrics.values()), style="bold" if name == "overall" else ""
        )
    Console().print(table)


@app.command()
def show(
    sources: Sources,
    run: Annotated[str | None, typer.Option(help="Draw this run's prediction too.")] = None,
    scene: Annotated[int, typer.Option(min=0, help="The scene's number, from 0.")] = 0,
    scenario_id: Annotated[str | None, typer.Option("--id", help="The scene's id, instead of its number.")] = None,
    out: Annotated[Path | None, typer.Option(help="A .png or .gif file.", show_default="SCENARIO_ID.png")] = None,
    task: Task = None,
) -> None:
    """Draw a scene's map, truth and prediction over the waypoints."""
    from jobs.occupancy_flow import show as work

    print(f"Wrote {work.show(open_source(sources), scenario_id or scene, out, _task(task), run)}.")


def main() -> None:
    logging.basicConfig(format="%(message)s")
    logging.getLogger("jobs").setLevel(logging.INFO)
    try:
        app(prog_name="occupancy-flow")
    except (UserError, OSError) as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(2 if isinstance(error, UserError) else 1)
