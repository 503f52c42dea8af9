"""What an error's message says about its cause."""

import re

PEER_SECONDS = 10.0  # from a lost peer until its own failure is known: a script or torchrun can be slow to exit

HARDWARE = re.compile(
    r"(CUDA|HIP) (driver |unknown )?error(?!: (out of memory|device-side))|CUDA driver initialization failed"
    r"|No (CUDA|HIP) GPUs are available|NCCL|cuDNN|ECC|Input/output error"
)
LOST_PEER = re.compile(
    r"(closed|reset) by (remote )?peer|Broken pipe|remote process exit|Failed to recv|Connection refused"
    r"|No route to host|Network is unreachable|Connection timed out"
)


def is_lost_peer(message: str) -> bool:
    """Whether a collective has failed only because another rank is gone."""
    return bool(re.search(r"gloo|NCCL|torch\.distributed", message) and LOST_PEER.search(message))
