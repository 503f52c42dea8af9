"""Works out a fault's cause: from an error's message, and for a hang from where each rank says that it is."""

import re
import signal

from launcher.runs.protocol import Failure, RankEvent, Stalled

MAX_NAMED = 4
OUT_OF_MEMORY = "The process was killed by SIGKILL, as the kernel ran out of memory for it."

# A kernel's bug comes to light in whichever call is next, so its words may stand inside NCCL's or cuDNN's error.
_OF_THE_JOB = (
    r"illegal (memory access|instruction)|misaligned address|device-side assert|out of memory|invalid usage"
    r"|invalid (configuration )?argument|too many resources requested|no kernel image|when stream is capturing"
)
_OF_THE_NODE = (
    r"(CUDA|HIP) (driver |unknown )?error|CUDA driver initialization failed|No (CUDA|HIP) GPUs are available"
    r"|NCCL|cuDNN|ECC|Input/output error"
)
# Of a processor without an instruction, and of memory or a mapped file that fails. Other signals come on any node.
HARDWARE_SIGNALS = (signal.SIGILL, signal.SIGBUS)
HARDWARE = re.compile(rf"\A(?!.*({_OF_THE_JOB})).*({_OF_THE_NODE})", re.DOTALL)
LOST_PEER = re.compile(
    r"(closed|reset) by (remote )?peer|Broken pipe|remote process exit|Failed to recv|Connection refused"
    r"|No route to host|Network is unreachable|Connection timed out"
)


def is_lost_peer(message: str) -> bool:
    """Whether a collective has failed only because another rank is gone."""
    return bool(re.search(r"gloo|NCCL|torch\.distributed", message) and LOST_PEER.search(message))


def describe_hang(summary: str, events: list[RankEvent], ranks: int) -> Failure:
    """Names the ranks that caused a hang: those that are not waiting in a collective, or give no answer."""
    answers = {event.rank: event for event in events if isinstance(event, Stalled)}
    stragglers = [rank for rank in range(ranks) if rank not in answers or not answers[rank].waits_for_others]
    if not answers or not stragglers or len(stragglers) == ranks > 1:
        return Failure("hung", summary)
    nodes = {rank: node for answer in answers.values() for rank, node in enumerate(answer.nodes)}
    nodes |= {rank: answer.node for rank, answer in answers.items()}
    named = [_describe(rank, nodes.get(rank), answers.get(rank)) for rank in stragglers[:MAX_NAMED]]
    more = f", and {len(stragglers) - MAX_NAMED} more" if len(stragglers) > MAX_NAMED else ""
    is_one_node = len({nodes.get(rank) for rank in stragglers}) == 1
    node = nodes.get(stragglers[0]) if is_one_node else None
    is_the_nodes = node is not None and len(set(nodes.values())) > 1  # since other nodes got through the same step
    message = f"{summary} The run waited for {', and for '.join(named)}{more}."
    return Failure("hung", message, stragglers[0], node, hardware=is_the_nodes)


def _describe(rank: int, node: str | None, answer: Stalled | None) -> str:
    place = f"which was at {answer.place}" if answer and answer.place else "which gave no answer"
    return f"rank {rank} on {node}, {place}" if node else f"rank {rank}, {place}"
