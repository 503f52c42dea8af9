"""Leaves out the wait on the line that STANDIN_LEAVE_OUT names, as `launcher/core/cuda.py:28`."""

import os
import sys

import torch

from cuda_standin import WAITS


def install():
    for owner in (torch.cuda, torch.cuda.Stream, torch.cuda.Event, torch.Tensor):
        for name in WAITS:
            if hasattr(owner, name):
                setattr(owner, name, _optional(getattr(owner, name)))


def _optional(wait):
    def wait_elsewhere(*arguments, **options):
        caller, place = sys._getframe(1), os.environ.get("STANDIN_LEAVE_OUT")
        if not place or not f"{caller.f_code.co_filename}:{caller.f_lineno}".endswith(place):
            wait(*arguments, **options)

    return wait_elsewhere
