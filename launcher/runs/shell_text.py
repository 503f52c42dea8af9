"""Finds the files that a line of shell may hand to a program which cannot be sent to the run's copy.

All that is named counts, and a variable may stand for anything. Only a line that plainly starts Python, or reads no
file, is passed over. A command's Python loads this file, so it uses the standard library alone.
"""

from __future__ import annotations

import fnmatch
import os
import re
from collections.abc import Mapping, Sequence

from .as_submitted import is_text

_PYTHON = re.compile(r"python[\d.]*|torchrun|accelerate|deepspeed")
_SHELL = re.compile(r"(ba|da|z)?sh")
_KEEP_THE_ENVIRONMENT = {"env", "srun", "mpirun", "timeout", "numactl", "taskset", "uv", "poetry", "conda", "pixi"}
_LOSES_THE_PATH = re.compile(r"(unset|-u) .*PYTHONPATH|env +-i|--export\b|python[\d.]* +(-\S+ +)*-[a-zA-Z]*[IES]\b")
_REPLACES_THE_PATH = re.compile(r"PYTHONPATH=(?!\S*\$\{?PYTHONPATH)")
_READS_NO_FILE = re.compile(r"echo|printf|cd|export|set|test|\[+|for|exit|mkdir|tee|dirname|which|module")
_BEFORE_A_PROGRAM = re.compile(r"(\s*(if|then|elif|else|do|while|until|exec|time|nohup|[!{]|\w+=\S*)(?!\S))*")
_VARIABLE = re.compile(r"\$(?:\{(\w+|@)[^\w}]*([^}]*)\}|(\w+|@))")
_REDIRECTED = re.compile(r">>? *([^\s<>;|&]+)")
_WRITTEN = re.compile(r"^ *(?:(?:mkdir|tee|touch|rm) ([^<>]*)|(?:cp|mv|rsync) [^<>]* (\S+))")


def as_line(words: Sequence[str]) -> str:
    """A command that no shell has read. Its words are only names, unless it starts one."""
    has_a_shell = any(_SHELL.fullmatch(os.path.basename(word)) for word in words)
    if has_a_shell and any(re.match(r"-\w*c", word) for word in words):
        return "\n".join(word for word in words if word[:1] != "-")
    return " ".join(re.sub(r"[^\w./=-]", " ", word) for word in words)


class ShellReader:
    def __init__(self, files: Mapping[str, str], others: Mapping[str, str]) -> None:
        """The path of each file that is copied, and of those that are not, by place."""
        self.files, self.others = files, others
        self.compared: set[str] = set()
        self.scripts: set[str] = set()  # of those, the ones that a shell runs
        self.outputs: set[str] = set()  # the paths that it writes to
        self._values: dict[str, str] = {}

    def read(self, text: str, is_served: bool = False) -> None:
        """Text that `is_served` from the copy has had its PYTHONPATH mended."""
        text = re.sub(r"""(?m)^\s*#.*|["']""", "", text).replace("\\\n", " ")
        if _LOSES_THE_PATH.search(text) or (not is_served and _REPLACES_THE_PATH.search(text)):
            self.compared.update(self.files)
        while (flat := re.sub(r"\$\(([^()]*)\)|`([^`]*)`", self._read_inner, text)) != text:
            text = flat
        for line in re.split(r"[\n;|()]|&(?![\d>])|(?=<)", text):
            known = _VARIABLE.sub(lambda found: self._values.get(found[1] or found[3]) or found[2] or "*", line)
            self._values.update(re.findall(r"(\w+)=(\S*)", known))
            self.outputs.update(_REDIRECTED.findall(known))
            for words in _WRITTEN.findall(_BEFORE_A_PROGRAM.sub("", _REDIRECTED.sub("", known), 1)):
                self.outputs.update("".join(words).split())
            line = _VARIABLE.sub("*", _BEFORE_A_PROGRAM.sub("", _REDIRECTED.sub(" ", line), 1))
            self._read_words(line.replace("<", "< ").split())

    def _read_inner(self, found: re.Match[str]) -> str:
        self.read(found[1] or found[2] or "", is_served=True)
        return "*"

    def _read_words(self, words: list[str]) -> None:
        names = [os.path.basename(word) for word in words if word == "." or not (word[0] == "-" or os.path.isdir(word))]
        if not names or _READS_NO_FILE.fullmatch(words[0]) or _PYTHON.fullmatch(names[0]):
            return
        if any(map(_PYTHON.fullmatch, names)):
            self.compared.update(() if names[0] in _KEEP_THE_ENVIRONMENT else self.files)
            return
        runs_them = words[0] in (".", "source") or any(map(_SHELL.fullmatch, names))
        for index, word in enumerate(words):
            name = word.rpartition("=")[2]
            for place, path in self._meant_by(name).items() if name.strip("/") and (index or name != ".") else ():
                self.compared.add(place)
                is_run = (runs_them or not index) and bool(os.path.basename(name).strip("*"))
                if place not in self.scripts and is_text(path):
                    with open(path, errors="replace") as file:
                        if re.match(r"#!.*sh\b", first := file.readline(512)) or (is_run and first[:2] != "#!"):
                            self.scripts.add(place)
                            self.read(first + file.read())

    def _meant_by(self, word: str) -> dict[str, str]:
        """The shell may be in any folder, so only the last name counts. A folder stands for its copied files."""
        name = os.path.basename(re.sub(r"\{.*\}", "*", word).removesuffix("/*").rstrip("/")).rstrip(".") or "*"
        is_it, is_inside = (re.compile(fnmatch.translate(each)).match for each in (f"*[/ ]{name}", f"*/{name}/*"))
        meant = {place: path for place, path in self.files.items() if is_it(path) or is_inside(f"/{place}")}
        meant.update({place: path for place, path in self.others.items() if is_it(path)} if name.strip("*") else {})
        return {place: path for place, path in meant.items() if not place.endswith(".py")}
