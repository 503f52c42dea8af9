"""Finds the files that a command reads and writes without Python, since only Python can be sent to the run's copy."""

import os
import re
import shutil
from collections.abc import Sequence
from fnmatch import fnmatch
from pathlib import Path

from launcher.config.words import LAUNCHERS, SHELLS, first_line_of, is_python, program_index
from launcher.runs.as_submitted import CODE, MODULES
from launcher.runs.sources import Sources, names_in

_READ_NO_FILE = {"echo", "printf", "cd", "export", "local", "set", "test", "[", "[[", "mkdir", "dirname", "basename"}
_BEFORE_A_PROGRAM = {"if", "then", "elif", "else", "do", "while", "until", "!", "{", "exec", "env", "time", "nohup"}
_VARIABLE = re.compile(r"\$(?:\{(\w+|@)(?::?[-=]([^}]*))?\}|(\w+|@))")
_ASSIGNMENT = re.compile(r"""\b(\w+)=("[^"]*"|\S*)|\bfor (\w+) in (.*)""")
_OUTPUT = re.compile(r"""(?:>>?|\btee +(?:-a +)?|\bmkdir +(?:-p +)?) *["']?([\w./-]+)""")
_DROPS_THE_PATH = re.compile(r"\bunset .*\bPYTHONPATH|\benv +(?:-i|-u *PYTHONPATH)|\bpython[\d.]* +-[a-zA-Z]*[IES]\b")
_REPLACES_THE_PATH = re.compile(r"\bPYTHONPATH=(?!\S*\$\{?PYTHONPATH)")


class ShellReader:
    """Fills in the `compared` and the `outputs` of the sources. Where it cannot tell, a file is compared."""

    def __init__(self, sources: Sources, folder: Path) -> None:
        self.sources, self.folder = sources, folder
        self.variables: dict[str, str] = {}

    def read_command(self, words: Sequence[str], script: Path | None) -> None:
        """The command's own words and script are served from the copy, with PYTHONPATH mended."""
        first = program_index(words)
        self.variables = {name: value for name, _, value in (word.partition("=") for word in words[1:first])}
        if os.path.basename(words[first]) in SHELLS or (script and _interpreter(script) in SHELLS):
            arguments = [word for word in words[first:] if not script or (self.folder / word).resolve() != script]
            self.variables |= dict.fromkeys("@123456789", " ".join(arguments[1 if script else 3 :]))
            self._read(script.read_text(errors="replace") if script else "\n".join(words[first + 1 :][:2]))
        else:
            self._read(" ".join(re.sub(r"[^\w./=-]", " ", word) for word in words))
        outputs = {os.path.normpath(self.folder / path) for path in self.sources.outputs}
        for place, path in list(self.sources.files.items()):
            if str(path) in outputs:
                del self.sources.files[place]
        self.sources.compared[:] = [place for place in self.sources.compared if place in self.sources.files]

    def _read(self, text: str, is_served: bool = True) -> None:
        text = re.sub(r"(?m)(^|\s)#.*", "", text).replace("\\\n", " ")
        if _DROPS_THE_PATH.search(text) or (not is_served and _REPLACES_THE_PATH.search(text)):
            self.sources.compared[:] = self.sources.files
        for piece in re.split(r"[\n;|()`<]|&(?![\d>])", text):
            piece = _VARIABLE.sub(self._value, piece)
            for name, value, counter, values in _ASSIGNMENT.findall(piece):
                self.variables[name or counter] = (value or values).strip("\"'")
            self.sources.outputs += [path for path in _OUTPUT.findall(piece) if path not in self.sources.outputs]
            words = [word.strip("\"'") for word in _OUTPUT.sub("", piece).split()]
            while words and (words[0] in _BEFORE_A_PROGRAM or re.match(r"\w+=", words[0])):
                del words[0]
            if words and words[0] not in (*_READ_NO_FILE, "for") and not self._starts_python(words):
                self._compare_what_is_named(words)

    def _value(self, match: re.Match[str]) -> str:
        known = [self.variables.get(match[1] or match[3]), match[2]]
        return " ".join(filter(None, known)) or "*"

    def _starts_python(self, words: Sequence[str]) -> bool:
        """Also through a wrapper, such as srun or `uv run`, and as a program that is written in Python."""
        program = self.folder / words[0] if os.sep in words[0] else shutil.which(words[0])
        if words[0] in SHELLS:
            return False
        if program and is_python(_interpreter(Path(program))):
            return True
        return any(is_python(word) or word in LAUNCHERS for word in words)

    def _compare_what_is_named(self, words: Sequence[str]) -> None:
        names = names_in(" ".join(words))
        patterns = [os.path.basename(word) for word in words if "*" in word and word.endswith(CODE)]
        for place, path in list(self.sources.files.items()):
            is_named = path.name in names or any(fnmatch(path.name, pattern) for pattern in patterns)
            if is_named and place not in self.sources.compared and not place.endswith(MODULES):
                self.sources.compared.append(place)
                if words[0] in ("source", ".", *SHELLS) or place.endswith(".sh") or _interpreter(path) in SHELLS:
                    self._read(path.read_text(errors="replace"), is_served=False)


def _interpreter(path: Path) -> str:
    """The name of the program in a file's `#!` line."""
    words = first_line_of(path)
    return os.path.basename(words[program_index(words)]) if words else ""
