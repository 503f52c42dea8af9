"""The compiled part, and the log of its events."""

import atexit
import ctypes
import os
import sys
import threading
from pathlib import Path

PLACES = 3  # frames that an event names

_PATH = str(Path(__file__).parents[1] / "libcuda_standin.so")
_OF_NO_INTEREST = ("/torch/", "/cuda_standin/", "/contextlib.py")

library = ctypes.PyDLL(_PATH)
library.standin_generator.restype = ctypes.c_void_p
library.standin_pin.argtypes = [ctypes.c_void_p, ctypes.c_size_t]
library.standin_unpin.argtypes = [ctypes.c_void_p]

_callbacks = []  # ctypes does not keep them alive


def start(on_event, are_peers_stalled):
    def report(kind, what):
        log(kind.decode(), what.decode())
        on_event(kind.decode(), what.decode())

    _callbacks.append(ctypes.CFUNCTYPE(None, ctypes.c_char_p, ctypes.c_char_p)(report))
    _callbacks.append(ctypes.CFUNCTYPE(ctypes.c_bool)(are_peers_stalled))
    library.standin_start(*_callbacks)
    atexit.register(library.standin_stop_reporting)


def log(kind, what):
    if not (folder := os.environ.get("STANDIN_LOG")):
        return
    frame, places = sys._getframe(), []
    while frame and len(places) < PLACES:
        path = frame.f_code.co_filename
        if not any(part in path for part in _OF_NO_INTEREST):
            places.append(f"{'/'.join(path.split('/')[-2:])}:{frame.f_lineno}")
        frame = frame.f_back
    rank = os.environ.get("LAUNCHER_RANK", os.environ.get("RANK", "-"))
    with open(f"{folder}/{os.getpid()}.log", "a") as file:
        file.write("\t".join((rank, threading.current_thread().name, kind, what, " < ".join(places))) + "\n")
