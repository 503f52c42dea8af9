"""A stand-in for training that imports no torch, and so starts in a moment. It counts to 12, with all ranks in step.

As a Job's rank (see `submit_puppet`) or with `speak`, it speaks the protocol. Otherwise it is a plain script that
saves at TERM, or at the signal that it is given, and exits 0. It takes the toy's orders at `start`, `step-N` and `end`.
"""

import json
import os
import signal
import sys
import time
from pathlib import Path

STEPS, SAVE_EVERY = 12, 4

run, attempt = Path(os.environ["LAUNCHER_RUN"]), int(os.environ["LAUNCHER_ATTEMPT"])
rank = int(os.environ.get("RANK") or os.environ.get("SLURM_PROCID") or 0)
ranks = int(os.environ.get("WORLD_SIZE") or os.environ.get("SLURM_STEP_NUM_TASKS") or 1)
speaks = "launcher.job" in sys.argv or "speak" in sys.argv
checkpoint = Path(os.environ.get("PUPPET_CHECKPOINT") or run / "puppet.ckpt")
events = Path(os.environ["LAUNCHER_KEEPER_EVENTS"]).parent
received = []


def reach(point):
    path = Path(os.environ.get("TOY_ORDERS", "/nonexistent")) / point
    try:
        order = json.loads(path.read_text())
    except (OSError, ValueError):
        return
    if order["node"] != os.environ.get("SLURMD_NODENAME") if order["node"] else order["rank"] != rank:
        return
    if order["once"]:
        path.unlink()
    arrived = path.with_suffix(".arrived")
    arrived.with_suffix(".partial").write_text(str(os.getpid()))
    arrived.with_suffix(".partial").replace(arrived)
    while (order["do"] == "await_signal" and not received) or (order["do"] == "hold" and arrived.exists()):
        time.sleep(0.02)
    if order["do"] == "raise":
        raise ValueError(order["text"] or f"the puppet broke at {point}")
    if order["do"] == "die":
        os.kill(os.getpid(), signal.SIGKILL)


def agree_to_stop(step):
    """A collective, through files."""
    (folder := run / "votes" / f"{attempt}-{step}").mkdir(parents=True, exist_ok=True)
    (folder / f"{rank}.{'stop' if received else 'on'}").touch()
    while len(votes := os.listdir(folder)) < ranks:
        time.sleep(0.01)
    return any(vote.endswith("stop") for vote in votes)


def publish(path, value):
    path.with_name(".partial").write_text(json.dumps(value))
    path.with_name(".partial").replace(path)


def record(event, **fields):
    with (events / f"attempt-{attempt:04}.rank-{rank}.jsonl").open("a") as file:
        print(json.dumps({"event": event, "time": time.time(), "signals": received, **fields}), file=file)


def report(start, step, saved):
    if speaks and rank == 0:
        (events / "heartbeat").touch()
        progress = {"start_step": start, "end_step": step, "saved_step": saved, "total_steps": STEPS}
        publish(events / f"attempt-{attempt:04}.progress.json", progress | {"time": time.time()})


def listen():
    names = ["SIGTERM", "SIGUSR2"] if speaks else [word for word in sys.argv if word.startswith("SIG")] or ["SIGTERM"]
    for name in names:
        signal.signal(signal.Signals[name], lambda number, _: received.append(signal.Signals(number).name))
    if speaks:
        signal.signal(signal.SIGUSR1, lambda *_: print("stacks of the puppet"))
        signal.pthread_sigmask(signal.SIG_SETMASK, set())
        os.kill(int(os.environ["LAUNCHER_KEEPER"]), signal.SIGRTMIN)


listen()
step = start = saved = json.loads(checkpoint.read_text()) if checkpoint.exists() else 0
print(f"starting from step {start}")
try:
    reach("start")
    stop = False
    while step < STEPS and not stop:
        report(start, step, saved)
        reach(f"step-{step}")
        stop = agree_to_stop(step)
        step += 1
        if rank == 0 and "curves" in sys.argv:
            with (run / "metrics.jsonl").open("a") as file:
                print(json.dumps({"step": step, "loss": 1 / step, "acc@1": None}), file=file)
        if rank == 0 and (stop or step % SAVE_EVERY == 0):
            publish(checkpoint, saved := step)
except ValueError as error:
    if speaks:
        node, hardware = os.environ.get("SLURMD_NODENAME"), "CUDA" in str(error)
        record("failed", kind="crashed", message=str(error), rank=rank, node=node, step=step, hardware=hardware)
    raise
report(start, step, saved)
agree_to_stop("end")
print(f"left at step {step} with {sorted(set(received))}")
if speaks:
    record("completed" if step == STEPS else "stopped")
reach("end")
sys.exit(75 if speaks and step < STEPS else 0)
