"""How the ranks of one start find each other."""

import ipaddress
import socket
from datetime import timedelta

import torch.distributed as dist

from launcher.core.address import JOIN_SECONDS, address_file, wait_for_address
from launcher.core.placement import Placement
from launcher.runs.directory import Run
from launcher.runs.files import write_json
from launcher.slurm.environment import own_address


def meet(run: Run, placement: Placement) -> dist.Store:
    """Rank 0 listens on a port that the system says is free, and leaves its address in the run directory."""
    if placement.size == 1:
        return dist.HashStore()
    if placement.starter == "torchrun":
        store, _, _ = next(dist.rendezvous("env://", timeout=timedelta(seconds=JOIN_SECONDS)))
        return dist.PrefixStore(f"launcher-{placement.launch}", store)
    path = address_file(run, placement)
    timeout = timedelta(seconds=JOIN_SECONDS)
    if placement.rank == 0:
        host = "127.0.0.1" if placement.starter == "local" else own_address()
        server = listen(host)
        port = server.getsockname()[1]
        write_json(path, [host, port], durable=False)
        try:
            return dist.TCPStore(host, port, placement.size, True, timeout, master_listen_fd=server.detach())
        finally:
            path.unlink()
    host, port = wait_for_address(run, placement)
    return dist.TCPStore(host, port, placement.size, False, timeout)


def listen(host: str) -> socket.socket:
    try:
        family = socket.AF_INET6 if ipaddress.ip_address(host).version == 6 else socket.AF_INET
        return socket.create_server((host, 0), family=family, backlog=4096)
    except (ValueError, OSError):  # a host's own name often points at loopback, though only on that host
        if socket.has_dualstack_ipv6():
            return socket.create_server(("", 0), family=socket.AF_INET6, dualstack_ipv6=True, backlog=4096)
        return socket.create_server(("", 0), backlog=4096)
