"""Where a command works, and what it is given in place of files that were edited since it was submitted.

A single run works in the folder that it was submitted from. A run of a sweep and a rerun work in RUN/work/, which has
the project as it was submitted, and links to all else in it and beside it.
"""

import filecmp
import json
import os
import shutil
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

import msgspec

from launcher.errors import UserError
from launcher.runs import links
from launcher.runs.as_submitted import AsSubmitted, advice
from launcher.runs.directory import HOME, Run
from launcher.runs.files import Record, write_json
from launcher.runs.redirect import ORIGINS
from launcher.runs.snapshot import link_or_copy
from launcher.runs.sources import is_apart

WORK = "work"


class Files(msgspec.Struct, frozen=True):
    """What the sitecustomize is told."""

    run: str
    code: str
    copies: dict[str, str]  # the place in `code` of each original file or folder
    marks: str | None  # the folder that records the script's writes; None for a run that runs inside `code`
    inside: str | None  # the folder that the code is imported from, if that is not its own
    moved: dict[str, str]  # as `copies`, for that folder

    def as_variable(self) -> str:
        return json.dumps(msgspec.to_builtins(self))

    def copy_of(self, path: str) -> str | None:
        """The submitted version of a file, unless the script has written its own."""
        for whole in (Path(os.path.abspath(path)), Path(path).resolve()):
            for original, place in {**self.copies, **({self.inside: "."} if self.inside else {})}.items():
                if (
                    whole.is_relative_to(original)
                    and (copy := Path(self.code, place) / whole.relative_to(original)).is_file()
                ):
                    return str(copy)
        return None

    def refuse_changes(self) -> None:
        """Raises if a file has changed that the command reads past the copy."""
        origins = _origins(Path(self.code)) | {"copies": self.copies}
        if self.marks is None or not origins["compared"]:
            return
        submitted = AsSubmitted(self.code, origins, self.marks)
        for place in origins["compared"]:
            is_in_own_folder = self.inside and place in submitted.files and not place.startswith(".elsewhere/")
            if not is_in_own_folder and submitted.has_changed(path := submitted.path_of(place)):
                raise UserError(advice(path))


def files_of(run: Run) -> Files | None:
    """None for a run without a copy."""
    if not ((code := run.code()) / ORIGINS).exists():
        return None
    origins = _origins(code)
    project = _project(origins, Path(run.config_values()["command"]["folder"]))
    copies = {str(project): "."} | origins["copies"]  # the first is where it is now, should it have moved
    if runs_inside_its_copy(run):
        return Files(str(run.path), str(code), copies, None, str(code), copies)
    inside = str(_own_project(run)) if run.folder_link.is_symlink() else None
    moved = {original: place for original, place in copies.items() if place == "."}
    return Files(str(run.path), str(code), copies, str(run.home / "written"), inside, moved)


def copy_of_folder(run: Run) -> Path:
    """The place in the snapshot of the folder that the command was submitted from."""
    return run.code() / _below_project(_origins(run.code())) if (run.code() / ORIGINS).exists() else run.code()


def runs_inside_its_copy(run: Run) -> bool:
    """As a command's run of 3e0c197 does, whose files beside `__file__` are therefore in that copy."""
    return run.home == run.path and run.exists() and bool(run.config_values().get("command"))


def keep_what_was_written(earlier: Path, code: Path) -> None:
    """Gives the new snapshot of such a run the files that its script has written into the earlier one."""
    for place, is_written in _files_in(earlier):
        if is_written:
            (code / place).parent.mkdir(parents=True, exist_ok=True)
            if code.resolve() in (code / place).parent.resolve().joinpath("_").parents:  # and not behind a link
                (code / place).unlink(missing_ok=True)
                link_or_copy(earlier / place, code / place)
                os.utime(code / place, (time.time(),) * 2)  # by which the next snapshot will know it


def inherit_writes(run: Run, awaited: Run) -> None:
    """What a run has written to the project is no edit, to the run that has waited for it."""
    for mark in (awaited.home / "written").glob("*") if run.home != run.path else ():
        (run.home / "written").mkdir(exist_ok=True)
        (run.home / "written" / mark.stem).touch()


def give_own_folder(run: Run, left_out: Sequence[str]) -> None:
    """It is filled when the run starts. `left_out` are paths in the project that it gets no link to."""
    origins = _origins(run.code())
    name = _project(origins, Path(origins["folder"])).name
    run.folder_link.symlink_to(Path("..", WORK, name, _below_project(origins)))
    write_json(run.home / "work.json", {"code": None, "left_out": list(left_out)})


def prepare(run: Run, submitted_from: Path) -> None:
    """Brings a run's own folder up to its snapshot, and to what is in the project now."""
    if not run.folder_link.is_symlink():
        return
    try:
        _prepare(run, submitted_from)
    except OSError as error:
        raise UserError(f"Cannot make the run's working folder: {error}. Mend that, and resume.") from None


def _prepare(run: Run, submitted_from: Path) -> None:
    code, own, state = run.code(), _own_project(run), json.loads((run.home / "work.json").read_bytes())
    origins, top = _origins(code), str(run.path)
    project, below = _project(origins, submitted_from), _below_project(origins)
    targets = {"project": project, "parent": project.parent, run.folder_link.name: Path("..", WORK, own.name, below)}
    for name, target in targets.items():
        if not (link := run.home / name).is_symlink() or link.readlink() != target:
            link.unlink(missing_ok=True)
            link.symlink_to(target)
    places = [place for place in origins["files"] if not place.startswith(".elsewhere/")]
    own.mkdir(parents=True, exist_ok=True)
    links.link_entries(str(own.parent), f"../{HOME}/parent")
    for folder in sorted({below, *below.parents, *(folder for place in places for folder in Path(place).parents)}):
        links.make_own(str(own / folder), top)
        (own / folder).mkdir(exist_ok=True)
        links.link_entries(str(own / folder), os.path.relpath(run.home / "project" / folder, own / folder))
    for place in state["left_out"]:
        links.make_own(str(own / place), top)
    for path in origins["outputs"]:
        links.make_own(os.path.normpath(own / below / path), top, keep_content=True)
    if state["code"] != code.name:
        _update_code(own, top, places, code, run.home / state["code"] if state["code"] else None)
        write_json(run.home / "work.json", state | {"code": code.name})


def _update_code(own: Path, top: str, places: list[str], code: Path, earlier: Path | None) -> None:
    """What the script has written stays."""
    for place in _origins(earlier)["files"] if earlier else ():
        if earlier and (own / place).is_file() and filecmp.cmp(own / place, earlier / place, shallow=False):
            (own / place).unlink()
    for place in places:
        links.make_own(str(own / place), top)
        if not (earlier and (own / place).exists()):
            shutil.copy2(code / place, own / place)


def written_by(run: Run, spans: Sequence[tuple[float, float]]) -> list[str]:
    """The paths in the project of the files that were written in those times, while the run worked there."""
    if run.folder_link.is_symlink():
        return json.loads((run.home / "work.json").read_bytes())["left_out"]
    project = _project(_origins(run.code()), Path(run.config_values()["command"]["folder"]))
    found = []
    for folder, folders, names in os.walk(project):
        folders[:] = [name for name in folders if name[0] != "." and not is_apart(Path(folder, name))]
        for path in (f"{folder}/{name}" for name in names):
            changed = os.lstat(path).st_mtime
            if any(start <= changed <= end for start, end in spans):
                found.append(os.path.relpath(path, project))
    return found


def _own_project(run: Run) -> Path:
    return run.path.joinpath(*run.folder_link.readlink().parts[1:3])


def _origins(code: Path) -> Record:
    origins = json.loads((code / ORIGINS).read_bytes())
    if "files" not in origins:  # 3e0c197 listed none, and copied no more than the working folder
        files = [place for place, is_written in _files_in(code) if not is_written]
        folder = next(iter(origins["copies"]), "/")
        origins |= {"folder": folder, "files": files, "compared": [], "outputs": []}
    return origins


def _files_in(code: Path) -> Iterator[tuple[str, bool]]:
    """The place of each file in a snapshot that is no link, and whether it was written after the snapshot was taken."""
    taken = max(path.stat().st_mtime_ns for path in code.glob(".*.json"))
    for folder, folders, names in os.walk(code):
        folders[:] = [name for name in folders if name not in ("__pycache__", ".site")]
        for path in (Path(folder, name) for name in names if folder != str(code) or name[0] != "."):
            if not path.is_symlink():
                yield str(path.relative_to(code)), path.stat().st_mtime_ns > taken


def _below_project(origins: Record) -> Path:
    """The path from the project to the folder that the command was submitted from."""
    return Path(os.path.relpath(origins["folder"], next(iter(origins["copies"]), origins["folder"])))


def _project(origins: Record, submitted_from: Path) -> Path:
    folder = submitted_from.resolve()
    return [folder, *folder.parents][len(_below_project(origins).parts)]
