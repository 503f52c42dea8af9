"""A controller for jobs whose work per sample varies, such as the rays of a radiance field."""

from collections.abc import Mapping

from torch import nn

from launcher.errors import UserError


class DynamicBatchSize(nn.Module):
    """Resizes the next step's work so that the step's total of `Output.counts[count]` comes to `target`.

    Make it an attribute of the job and read `size` in `forward`. The trainer updates it after each step, with the
    same total on every rank, and logs it; it is saved with the job.
    """

    def __init__(self, count: str, *, target: int, initial: int, minimum: int = 1, maximum: int = 2**20) -> None:
        super().__init__()
        if target < 1 or not 1 <= minimum <= initial <= maximum:
            raise UserError(
                f"DynamicBatchSize({count!r}) needs target >= 1 and 1 <= minimum <= initial <= maximum, "
                f"not {target=}, {minimum=}, {initial=}, {maximum=}."
            )
        self.count, self.target, self.minimum, self.maximum = count, target, minimum, maximum
        self.size = initial

    def update(self, counts: Mapping[str, float]) -> None:
        if self.count not in counts:
            raise UserError(
                f"DynamicBatchSize needs the count {self.count!r}, but the job reported {sorted(counts) or 'none'}. "
                f"Return Output(counts={{{self.count!r}: ...}}) from forward."
            )
        reported = counts[self.count]
        # A count of zero gives no ratio; doubling finds work again without a leap to the maximum.
        wanted = self.size * self.target / reported if reported > 0 else 2 * self.size
        self.size = round(min(max(wanted, self.minimum), self.maximum))

    def get_extra_state(self) -> int:
        return self.size

    def set_extra_state(self, state: int) -> None:
        self.size = state
