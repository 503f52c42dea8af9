"""How `verify` reads a script's own checkpoints."""

import argparse
import io

import numpy as np
import safetensors.torch
import torch

from launcher.core.rehearsal import fingerprints_of_file


def prints_of(state):
    torch.save(state, file := io.BytesIO())
    return fingerprints_of_file("last.pt", file.getvalue())


def test_values_inside_any_class_are_compared_one_by_one():
    def state(rate, seed):
        drawn = np.random.RandomState(seed).get_state()
        return prints_of({"model": {"w": torch.ones(2)}, "args": argparse.Namespace(rate=rate), "numpy": drawn})

    assert state(0.1, 0) == state(0.1, 0)
    [(key, value)] = state(0.2, 0).items() - state(0.1, 0).items()
    assert key.startswith("last.pt.args.") and key.endswith(".rate") and value == "0.2"
    assert {key.split(".")[2] for key, _ in state(0.1, 1).items() - state(0.1, 0).items()} == {"numpy"}


def test_no_code_of_a_file_is_run(tmp_path):
    class Toucher:
        def __reduce__(self):
            return open, (str(tmp_path / "touched"), "w")

    assert prints_of({"step": 3, "other": Toucher()})["last.pt.step"] == "3"
    assert not (tmp_path / "touched").exists()


def test_other_formats():
    assert [*fingerprints_of_file("a.safetensors", safetensors.torch.save({"w": torch.ones(2)}))] == ["a.safetensors.w"]
    assert fingerprints_of_file("a.json", b'{"step": 3}') == {"a.json.step": "3"}
    for garbled in (b"", b"PK\x03\x04 cut short", b"\x80\x04\xff"):
        assert fingerprints_of_file("a.pt", garbled) != fingerprints_of_file("a.pt", garbled + b"!")


def test_a_set_of_names_in_json_has_no_order():
    first, turned, other = (fingerprints_of_file("a.json", each) for each in (b'["q", "v"]', b'["v", "q"]', b'["q"]'))
    assert first == turned != other
