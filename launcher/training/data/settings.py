"""What a job changes in its dataset while it trains: an epoch, a curriculum's level, an image size."""

from typing import Any

from torch.utils.data import Dataset

from launcher.training.job import Job
from launcher.training.objects.attributes import PLAIN, Watch, holders_in, is_same, path_of

Saved = list[tuple[str, Any, Any]]  # the holder's path, the name, and the value


class DatasetSettings:
    """Notices such changes, since workers hold older copies of the dataset, and keeps them for a resume."""

    def __init__(self, dataset: Dataset, job: Job) -> None:
        self._dataset, self._job = dataset, job
        self._watch = Watch(self._holders())
        self._changed: dict[tuple[str, Any], Any] = {}
        self._is_news = False
        names = type(job).collate.__code__.co_names if hasattr(type(job).collate, "__code__") else ()
        self._read_by_collate = {name: vars(job)[name] for name in names if name in vars(job) and name != "progress"}

    def have_changed(self) -> bool:
        """Since the last call."""
        self._look()
        is_news, self._is_news = self._is_news, False
        for name, before in self._read_by_collate.items():
            self._read_by_collate[name] = now = getattr(self._job, name, None)
            is_news |= not is_same(now, before)
        return is_news

    def ignore_latest(self) -> None:
        """What a dataset changes while it loads, such as an open file or a cache, is its own business."""
        self._watch.changes()

    def state(self) -> Saved:
        self._look()
        return [(*key, value) for key, value in self._changed.items() if isinstance(value, PLAIN)]

    def unsaved(self) -> list[str]:
        """The changed attributes that hold more than a number or text."""
        return [path_of(*key) for key, value in self._changed.items() if not isinstance(value, PLAIN)]

    def restore(self, saved: Saved) -> None:
        holders = self._holders()
        for path, name, value in saved:
            holder = holders.get(path)
            if isinstance(holder, dict) or (isinstance(holder, list) and name < len(holder)):
                holder[name] = value
            elif holder is not None and isinstance(name, str):
                setattr(holder, name, value)

    def _look(self) -> None:
        if changes := self._watch.changes():
            self._changed |= {key: value for key, value in changes.items() if isinstance(key[1], str | int)}
            self._is_news = True
            self._watch = Watch(self._holders())

    def _holders(self) -> dict[str, Any]:
        return holders_in(self._dataset, skip=Job) | {"__class__": type(self._dataset)}
