"""Which validation samples each rank sees. Shards are never padded, so that every sample counts once."""

from typing import NamedTuple

from launcher.job.data.sampler import Request, pieces, share


class Shard(NamedTuple):
    requests: list[Request]
    counted: int  # the requests after these only keep the rank in step with the others


def shard_of(samples: int, batch_size: int, rank: int, ranks: int, even: bool) -> Shard:
    """With `even`, all ranks get batches of the same sizes: each runs the samples left over, and rank 0 counts them."""
    divided = samples - samples % ranks if even else samples
    own = pieces(share(divided, rank, ranks), batch_size)
    left_over = pieces(range(divided, samples), batch_size)
    requests = [Request(piece.start, list(piece)) for piece in own + left_over]
    return Shard(requests, len(requests) if rank == 0 else len(own))


def sample_of(shard: Shard, batches: int) -> Shard:
    """A few of its batches. The last is among them, since it is often the odd one."""
    if len(shard.requests) <= batches:
        return shard
    requests = [*shard.requests[: batches - 1], shard.requests[-1]]
    return Shard(requests, min(shard.counted, batches - 1) + (shard.counted == len(shard.requests)))
