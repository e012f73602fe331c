"""A DistributedDataParallel loop with checkpoints. It trains until the file `stop` appears beside them.

The model is one weight, whose gradient on each rank is -(rank + 1). So the weight after any step shows that every rank
took part in it and in all steps before it, across restarts too.
"""

import json
import os
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

FOLDER = Path("/checkpoints")
CHECKPOINT = FOLDER / "latest.pt"
STEPS_PER_CHECKPOINT = 5


def load(model: torch.nn.Module) -> int:
    """Restores the model, and returns the number of steps that it has had."""
    if not CHECKPOINT.exists():
        return 0
    saved = torch.load(CHECKPOINT)
    model.load_state_dict(saved["model"])
    return int(saved["step"])


def save(model: torch.nn.Module, step: int) -> None:
    partial = CHECKPOINT.with_suffix(".part")
    torch.save({"model": model.state_dict(), "step": step}, partial)
    partial.replace(CHECKPOINT)


def must_stop() -> bool:
    """Gives every rank the same answer."""
    seen = torch.tensor(int((FOLDER / "stop").exists()))
    dist.all_reduce(seen)
    return bool(seen)


def main() -> None:
    dist.init_process_group("gloo")
    rank = dist.get_rank()
    model = torch.nn.Linear(1, 1, bias=False)
    torch.nn.init.zeros_(model.weight)
    step = load(model)
    parallel = DistributedDataParallel(model)
    optimizer = torch.optim.SGD(parallel.parameters(), lr=1)
    generation = int(os.environ.get("BELAY_GENERATION", "0"))
    while not must_stop():
        optimizer.zero_grad()
        parallel(torch.tensor([-1.0 - rank])).backward()
        optimizer.step()
        step += 1
        if rank == 0 and step % STEPS_PER_CHECKPOINT == 0:
            save(model, step)
        report = {"number": step, "rank": rank, "generation": generation, "weight": model.weight.item()}
        print("step " + json.dumps(report | {"at": time.time()}), flush=True)
        time.sleep(0.1)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
