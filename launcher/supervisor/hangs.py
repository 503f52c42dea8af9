"""Works out which rank a hang waits for, from what each said when it was asked where it is."""

from launcher.runs.protocol import Failure, RankEvent, Stalled

MAX_NAMED = 4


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
    return Failure("hung", f"{summary} The run waited for {', and for '.join(named)}{more}.", stragglers[0], node)


def _describe(rank: int, node: str | None, answer: Stalled | None) -> str:
    place = f"which was at {answer.place}" if answer and answer.place else "which gave no answer"
    return f"rank {rank} on {node}, {place}" if node else f"rank {rank}, {place}"
