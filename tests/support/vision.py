"""Imports timm from the folder that `make venv` has put it in."""

import sys
from pathlib import Path
from unittest.mock import Mock

import pytest


def import_timm():
    """timm needs torchvision's Python code only. Its compiled operators are for a CUDA build of torch."""
    folder = Path(sys.prefix) / "vision"
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(folder)
        sys.modules.setdefault("torchvision._meta_registrations", Mock())
        return pytest.importorskip("timm")
