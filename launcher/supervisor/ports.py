"""Each attempt's MASTER_PORT. It gets a new one, since the last one may still be taken."""

import socket


class Ports:
    """They stay bound, or the kernel could give one to any connection while the ranks are still importing."""

    def __init__(self) -> None:
        self._held: list[socket.socket] = []  # for the present attempt and the next

    def advance(self) -> tuple[int, int]:
        """The port of the attempt that begins, and the one for its standbys."""
        if self._held:
            self._held.pop(0).close()
        while len(self._held) < 2:
            self._held.append(socket.socket())
            self._held[-1].bind(("", 0))
        # Since this one does not listen, a server with the same option may, as torch's do.
        self._held[0].setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, True)
        return self._held[0].getsockname()[1], self._held[1].getsockname()[1]

    def close(self) -> None:
        while self._held:
            self._held.pop().close()
