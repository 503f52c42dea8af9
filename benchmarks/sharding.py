"""A rank's peak memory under FSDP and under DDP, for the language model at 200 M parameters on 4 ranks."""

import resource
import tempfile
from pathlib import Path

import launcher

RANKS = 4


class Peak(launcher.Callback):
    """Each attempt trains two steps and saves, so the second covers a resume too."""

    def __init__(self, folder: str) -> None:
        import torch._dynamo
        import torch.distributed.checkpoint
        import torch.distributed.fsdp  # noqa: F401

        self.folder = Path(folder)

    def on_train_end(self) -> None:
        peak_mb = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**10
        with (self.folder / "peaks").open("a") as file:
            print(peak_mb, file=file)


def peak_mb(parallel: str, width: int, depth: int) -> float:
    with tempfile.TemporaryDirectory() as folder:
        (text := Path(folder, "text")).write_text("A short text. " * 100)
        settings = {
            "params": {"train": text, "width": width, "depth": depth, "heads": 4, "context": 16},
            "train": {"parallel": parallel, "batch_size": RANKS, "steps": 2},
            "optimizers.default.schedule": {"name": "constant"},
            "checkpoint.keep": 1,
            "callbacks": [{"name": f"{__file__}:Peak", "folder": folder}],
        }
        run = launcher.submit("language_model/demo", settings, local=True, procs=RANKS, run_dir=Path(folder, "run"))
        launcher.resume(run, {"train.steps": 3})
        peaks = [float(line) for line in Path(folder, "peaks").read_text().split()]
        assert len(peaks) == 2 * RANKS, launcher.status(run)
        return max(peaks)


def main() -> None:
    imports = peak_mb("fsdp", 8, 1)
    sharded, copied = (peak_mb(parallel, 1024, 16) - imports for parallel in ("fsdp", "ddp"))
    print(
        f"Beyond {imports:.0f} MB of imports: FSDP {sharded:.0f} MB, DDP {copied:.0f} MB, ratio {sharded / copied:.2f}"
    )


if __name__ == "__main__":
    main()
