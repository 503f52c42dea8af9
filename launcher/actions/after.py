"""Plans `--after`, and with it `{best}`."""

import re
import time
from collections.abc import Sequence
from itertools import takewhile
from pathlib import Path
from typing import Literal

from msgspec.structs import replace

from launcher.config.overrides import Override
from launcher.config.placeholders import BEST
from launcher.config.secrets import texts_in, with_texts
from launcher.config.section import Key, leaves
from launcher.config.tree import Tree
from launcher.errors import UserError
from launcher.runs.directory import Run
from launcher.runs.finding import find_runs, locate
from launcher.runs.waits import Heir, Wait
from launcher.slurm.waiting import look

_INHERITED = {"job", "command", "params", "train", "optimizers", "callbacks", "validation", "checkpoint"}
_AS_A_PATH = re.compile(r"(^|=)\{best\}(/|$)")  # elsewhere, the braces may be a script's own


def keys_of(overrides: Sequence[Override]) -> list[Key]:
    """Those that they set. A list is one value."""
    found = (key for each in overrides for key, _ in leaves(each.layer.values))
    return [tuple(takewhile(lambda part: isinstance(part, str), key)) for key in found]


class After:
    """`wait` is None if there is nothing to wait for, or nothing any more."""

    def __init__(self, name: str | Path | None) -> None:
        self._awaited = self.wait = None
        if name is not None:
            self._awaited = Wait(str(locate(name)), {str(run.path): run.identity() for run in find_runs(name)})
            self.wait = self._awaited if look(self._awaited, since=time.time()).unfinished else None

    def best(self) -> str:
        """The best run's path, or what stands for it until the wait is over."""
        if self._awaited is None:
            raise UserError(f"{BEST} is the best run of the sweep that --after names. Add --after SWEEP.")
        return self.wait.stand_in if self.wait else str(self._awaited.best().path)

    def is_asked_for_best(self, texts: Sequence[str]) -> bool:
        return any(BEST in text if self._awaited else _AS_A_PATH.search(text) for text in texts)

    def fill_in_best(self, layers: Sequence[Tree]) -> None:
        if asking := [each for each in layers if self.is_asked_for_best([text for _, text in texts_in(each.values)])]:
            best = self.best()
            for layer in asking:
                layer.values = with_texts(layer.values, lambda text: text.replace(BEST, best))

    def find(self, name: str | Path) -> str | Path:
        """For `{best}`, the best run. While that is not known, the first takes its place."""
        if name != BEST:
            return name
        return self.wait.runs[0].path if self.wait else self.best()

    def wait_as_heir(
        self,
        name: str | Path,
        parent: Run,
        typed: Sequence[Key],
        has_own_code: bool = False,
        checkpoint: Literal["last", "best"] | None = None,
    ) -> Wait | None:
        """The wait of a run that is made from `parent`, and that keeps the settings which were typed for it."""
        if self.wait is None or str(parent.path) not in self.wait.identities:
            return self.wait
        settings = Tree(parent.config().model_dump(mode="json", include=_INHERITED))
        for key in typed:
            if settings.get(key) is not None:
                settings.put(key, "typed")  # unlike its own value, which then counts as no copy
        code = None if has_own_code else parent.code().name
        heir = Heir(self.best() if name == BEST else str(parent.path), settings.values, code, checkpoint)
        return replace(self.wait, heir=heir)
