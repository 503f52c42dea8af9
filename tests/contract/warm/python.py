"""Takes Python's arguments and has server.py run them, in a fork. It passes signals on, and ends as the fork does."""

import marshal
import os
import signal
import socket
import sys
import threading

ignored = [int(number) for number in signal.valid_signals() if signal.getsignal(number) == signal.SIG_IGN]
blocked = [int(number) for number in signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())]
descriptors = [number for number in map(int, os.listdir("/proc/self/fd")) if os.path.exists(f"/proc/self/fd/{number}")]

server = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
server.connect(os.path.join(os.path.dirname(sys.argv[0]), "socket"))
request = sys.argv, dict(os.environ), os.getcwd(), ignored, blocked, descriptors
socket.send_fds(server, [marshal.dumps(request)], descriptors)
fork = int(server.recv(32))


def pass_signals_on():
    while True:
        os.kill(fork, signal.sigwait(signal.valid_signals()))


threading.Thread(target=pass_signals_on, daemon=True).start()
if (code := int(server.recv(32))) < 0:
    if -code != signal.SIGKILL:
        signal.signal(-code, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, {-code})
    signal.raise_signal(-code)
os._exit(code)
