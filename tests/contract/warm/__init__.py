"""A `python` that starts in a moment, since it is a fork of one that has imported torch and launcher.

WARM_IMPORTS names more modules to import before the fork. WARM_RELEASE is a folder with another launcher to use.
No `sitecustomize` runs in a fork, so a script is read where it lies.
"""

import atexit
import functools
import shutil
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

HERE, REAL_PYTHON = Path(__file__).parent, sys.executable


@functools.cache
def warm_python():
    """The path of the program. Its server lives as long as this process."""
    folder = Path(tempfile.mkdtemp(prefix="warm-"))  # a socket's path must be short
    python = folder / "python"
    python.write_text(f"#!{Path(REAL_PYTHON).resolve()} -IS\n{(HERE / 'python.py').read_text()}")
    python.chmod(0o700)
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as listener:
        listener.bind(str(folder / "socket"))
        listener.listen(64)
        command = [REAL_PYTHON, "-P", "-u", HERE / "server.py", str(listener.fileno())]
        server = subprocess.Popen(command, pass_fds=[listener.fileno()], stdin=subprocess.PIPE)
    atexit.register(shutil.rmtree, folder)
    atexit.register(server.stdin.close)
    return str(python)
