"""What the supervisor needs from a scheduler that has lent it nodes."""

from typing import NamedTuple, Protocol


class Notice(NamedTuple):
    """What the scheduler is doing to the job: `cause` is None while it just lets it run."""

    cause: str | None = None  # `preempted`, `time_limit`, `requeued`, `node_failure` or `cancelled`
    requeued: bool = False


class RequeueFailed(Exception):
    def __init__(self, message: str, is_refusal: bool) -> None:
        super().__init__(message)
        self.is_refusal = is_refusal  # whether another try is pointless


class Allocation(Protocol):
    job_id: str
    nodes: str | None
    script: str | None  # tells the job from another with the same id

    def notice(self) -> Notice: ...

    def lost_among(self, nodes: str) -> str | None:
        """Those of an attempt's nodes that the scheduler no longer hears from."""

    def can_spare(self, node: str) -> bool:
        """Whether the job could still be scheduled without this node."""

    def requeue(self) -> None:
        """Puts the job back into the queue, which ends this process soon after. Raises `RequeueFailed`."""

    def prepare_return(self, exclude: str | None) -> None:
        """Settles what the job asks for, once it is back in the queue. `exclude` is a node to stay away from."""

    def mail_at_end(self, address: str) -> None:
        """Has the scheduler send its mail when this job ends."""
