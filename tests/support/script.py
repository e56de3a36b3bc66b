"""The planted job as a script. Without --callbacks, it never hears of cofcallbacks."""

import argparse
import json
import os
import signal
import sys
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))


def fault(kind, at_call, rank, call):
    if call == at_call and int(os.environ.get("LOCAL_RANK", 0)) == rank:
        if kind == "raise":
            raise RuntimeError(f"planted, with {os.environ.get('MY_API_KEY')}")
        os.kill(os.getpid(), getattr(signal, kind))


def sleep_on(rank, seconds):
    if rank is None or int(os.environ.get("LOCAL_RANK", 0)) == rank:
        time.sleep(seconds)


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("framework")
    parser.add_argument("--callbacks", default="", help="Names, each perhaps with `:` and its arguments in JSON.")
    parser.add_argument("--steps", type=int, default=8)
    parser.add_argument("--options", type=json.loads, default={})
    parser.add_argument("--delays", type=json.loads, default={})
    parser.add_argument("--forward_s", type=float)
    parser.add_argument("--slow_rank", type=int)
    parser.add_argument("--fault", nargs=4, metavar=("KIND", "PHASE", "CALL", "RANK"))
    parser.add_argument("--also_bare", action="store_true", help="Train again without callbacks, and compare.")
    parser.add_argument("--hub_token")
    args = parser.parse_args()

    callbacks = []
    for name, _, options in (text.partition(":") for text in args.callbacks.split()):
        import cofcallbacks

        callbacks.append(getattr(cofcallbacks, name)(**json.loads(options or "{}")))

    from functools import partial

    import torch

    from support import planted

    actions = {args.fault[1]: partial(fault, args.fault[0], *map(int, args.fault[2:]))} if args.fault else {}
    delays = args.delays | ({"forward": args.forward_s} if args.forward_s else {})
    plant = planted.Plant(partial(sleep_on, args.slow_rank), actions, **delays)
    trainer, net = planted.train(args.framework, callbacks, plant, args.steps, **args.options)
    seen = getattr(trainer, "callback_handler", trainer).callbacks
    os.write(1, f"callbacks {[type(each).__name__ for each in seen if 'Cof' in type(each).__name__]}\n".encode())
    if args.also_bare:
        _, bare = planted.train(args.framework, [], plant, args.steps, **args.options)
        same = all(torch.equal(*pair) for pair in zip(net.parameters(), bare.parameters(), strict=True))
        os.write(1, f"identical {same}\n".encode())
    if torch.distributed.is_initialized():
        # gloo aborts a process that exits while one of its threads still frees a tensor (torch PR 179291).
        torch.distributed.destroy_process_group()
        time.sleep(0.2)


if __name__ == "__main__":
    main()
