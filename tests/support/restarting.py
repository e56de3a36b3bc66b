"""A loop that saves, is killed at given steps, resumes, and logs its own times. It runs as a script."""

import argparse
import contextlib
import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

LOOP = [sys.executable, __file__]
RANK = int(os.environ.get("RANK", 0))


def note(**event):
    if RANK == 0:
        with Path("own.jsonl").open("a") as log:
            log.write(json.dumps(event) + "\n")


def own_goodput():
    """The time of each step's last run, over the time from the first start to the end."""
    events = [json.loads(line) for line in Path("own.jsonl").read_text().splitlines()]
    kept_s = {event["step"]: event["took_s"] for event in events if "step" in event}
    return sum(kept_s.values()) / (events[-1]["end_s"] - events[0]["start_s"])


def die(step, how):
    """Once its status shows the step under way, so that a test knows what was written."""

    def is_written():
        status = max(Path().rglob("rank-0/status.json"), key=lambda file: file.stat().st_mtime)
        return json.loads(status.read_text())["step"] == step

    while not is_written():
        time.sleep(0.02)
    if how == "requeue":
        subprocess.run(["scontrol", "requeue", os.environ["SLURM_JOB_ID"]], check=True)
        signal.pause()
    os.kill(os.getpid(), signal.SIGKILL)


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--steps", type=int, default=60)
    parser.add_argument("--save_every", type=int, default=20)
    parser.add_argument("--step_s", type=float, default=0.02)
    parser.add_argument("--die", nargs="*", default=[], help="`kill-33` is killed once, after step 33.")
    parser.add_argument("--optimizer", default="Adam")
    parser.add_argument("--record", help="Without it, the script never hears of cofcallbacks.")
    args = parser.parse_args()

    import torch

    layer = model = torch.nn.Linear(2, 1)
    if "WORLD_SIZE" in os.environ:
        # torchrun's store outlives a restart, with the addresses of the ranks that died.
        store, rank, ranks = next(torch.distributed.rendezvous("env://"))
        store = torch.distributed.PrefixStore(os.environ["TORCHELASTIC_RESTART_COUNT"], store)
        torch.distributed.init_process_group("gloo", store=store, rank=rank, world_size=ranks)
        model = torch.nn.parallel.DistributedDataParallel(layer)
    optimizer, done = getattr(torch.optim, args.optimizer)(model.parameters(), 0.01), 0
    if Path("last.pt").exists():
        weights, state, done = torch.load("last.pt")
        layer.load_state_dict(weights)
        optimizer.load_state_dict(state)
    recording = contextlib.nullcontext()
    if args.record:
        from cofcallbacks import CofTimer, cofrecord

        recording = cofrecord([CofTimer()], folder=args.record)
    with recording:
        note(start_s=time.time())
        for step in range(done + 1, args.steps + 1):
            start_s = time.time()
            loss = model(torch.ones(2)).sum()
            for how in ("kill", "requeue"):
                if RANK == 0 and f"{how}-{step - 1}" in args.die and not Path(f"died-{how}-{step}").exists():
                    Path(f"died-{how}-{step}").touch()
                    die(step - done, how)
            time.sleep(args.step_s)
            loss.backward()
            optimizer.step()
            note(step=step, took_s=time.time() - start_s)
            if step % args.save_every == 0 and RANK == 0:
                torch.save((layer.state_dict(), optimizer.state_dict(), step), "last.pt")
        note(end_s=time.time())
    if torch.distributed.is_initialized():
        torch.distributed.destroy_process_group()
        time.sleep(0.2)  # gloo aborts a process that exits while one of its threads still frees a tensor.


if __name__ == "__main__":
    main()
