"""One pass over a loader, which a later attempt can resume at any batch."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from launcher.core.digest import quick_digest
from launcher.core.nested import as_plain
from launcher.core.random_state import generators_of, get_random_state, set_random_state
from launcher.core.registry import is_stateful
from launcher.errors import UserError


class Epoch:
    """Keeps the place in a loader: by its `state_dict()`, or else by starting it as before and reading up to there."""

    def __init__(self, number: int, generators: Mapping[str, Any]) -> None:
        self.number, self.batches_done = number, 0
        self.loader: Any = None
        self.gave_other_batches = False  # whether the first batch differs from the one in the checkpoint
        self.generators = dict(generators)  # the script's, and once it has started the loader's
        # How it began, in the plain form. The state at its top is for the script's lines above its inner loop.
        self.beginning = {"random_at_top": as_plain(get_random_state(generators)), "first_batch": None}

    def start(self, loader: Iterable[Any]) -> Iterator[Any]:
        self.loader = loader
        self.generators |= generators_of(loader)
        self.beginning = self.beginning | {"random_at_start": as_plain(get_random_state(self.generators))}
        return iter(loader)

    def resume(self, loader: Any, saved: Mapping[str, Any], on_batch: Callable[[], None]) -> Iterator[Any]:
        """As `start`, but past the batches that were done. It leaves the random state to the caller."""
        if is_stateful(loader) and saved["loader"] is not None:
            loader.load_state_dict(saved["loader"])
            self.batches_done = saved["batches_done"]
            return self.start(loader)
        if self.number > 0 and getattr(loader, "persistent_workers", False):
            iter(loader)  # draws the workers' seed, which only the first epoch does
        set_random_state(saved["random_at_start"], self.generators | generators_of(loader))
        batches = self.start(loader)
        for done in range(saved["batches_done"]):
            try:
                batch = next(batches)
            except StopIteration:
                raise UserError(
                    f"Epoch {self.number} had come to batch {saved['batches_done']}, but the loader now ends after "
                    f"{done}. Undo the change to the data or the batch size, or start a new run."
                ) from None
            if done == 0:
                self.note_first(batch)
            self.batches_done += 1
            on_batch()
        self.gave_other_batches = self.beginning["first_batch"] != saved["first_batch"]
        return batches

    def note_first(self, batch: Any) -> None:
        self.beginning = self.beginning | {"first_batch": quick_digest(batch)}

    def loader_state(self) -> Any:
        return self.loader.state_dict() if is_stateful(self.loader) else None
