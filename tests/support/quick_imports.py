"""Spares each Python of a test the garbage collections over torch's modules: 40% of what its start and exit cost.

`make venv` has this file imported at every start, where conftest.py's QUICK_IMPORTS is set.
"""

import atexit
import gc
import sys
from importlib.machinery import PathFinder

AHEAD = {"torch", "torch._dynamo", "torchmetrics", "lightning", "transformers", "transformers.trainer", "accelerate"}


def find_spec(name, path=None, target=None):
    if name not in AHEAD or not gc.isenabled() or not (spec := PathFinder.find_spec(name, path)):
        return None

    def exec_module(module):
        del spec.loader.exec_module
        AHEAD.discard(name)
        gc.disable()
        try:
            spec.loader.exec_module(module)
        finally:
            make_all_old()
            gc.enable()

    spec.loader.exec_module = exec_module
    return spec


def make_all_old():
    """Left frozen, a script's loaders would be hidden from launcher's search."""
    if not gc.get_freeze_count():
        gc.freeze()
        gc.unfreeze()


@atexit.register
def leave_the_modules_uncollected():
    cycle = [sys.modules["__main__"]]  # Python empties a module that is left, which closes its files
    cycle.append(cycle)
    gc.freeze()


sys.meta_path.insert(sys.meta_path.index(PathFinder), sys.modules[__name__])
