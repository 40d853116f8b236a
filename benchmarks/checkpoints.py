"""How long training stands still for a checkpoint, beside DeepSpeed's `save_checkpoint` followed by an upload.

    python -m benchmarks.checkpoints

BERT base on 2 ranks at ZeRO 2, with SeaweedFS on loopback as the store. The peer writes to local disk, and each rank
then uploads its files, all at once. Our pause covers the copy to host memory and any wait for the save before.
"""

import os
import statistics
import tempfile
import time
from functools import partial
from pathlib import Path

from benchmarks.common import print_table, workshop_in
from tests.support.jobs import InProcess
from tests.support.seaweed import BUCKET, WEED, seaweedfs

SAVES = 3


def timed_saves(scratch, train):
    """Runs `train`. At each checkpoint it times our save, lets the upload end, and then times the peer's."""
    import torch

    from orchestrator.store.filesystem import connect
    from orchestrator.training.checkpointing import CheckpointSaver

    save, rank = CheckpointSaver.save, torch.distributed.get_rank()

    def seconds(work):
        torch.distributed.barrier()
        started = time.perf_counter()
        work()
        torch.distributed.barrier()
        return time.perf_counter() - started

    def upload():
        store, target = connect(f"{BUCKET}/peer")
        files = sorted(Path(scratch, "latest-step").iterdir())[rank::2]
        store.put([str(file) for file in files], [f"{target}/{file.name}" for file in files])

    def both(saver, *arguments, **keywords):
        pause = seconds(partial(save, saver, *arguments, **keywords))
        background = seconds(saver.wait)
        written = seconds(partial(saver._engine._engine.save_checkpoint, scratch, "latest-step"))
        uploaded = seconds(upload)
        if rank == 0:
            with open(Path(scratch, "times"), "a") as times:
                print(pause, background, written, uploaded, file=times)

    CheckpointSaver.save = both
    train()


def wrap(scratch, train):
    return partial(timed_saves, scratch, train)


def main():
    if not WEED.exists():
        raise SystemExit("this benchmark needs SeaweedFS: run `make services`")
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryDirectory() as data, seaweedfs(data) as environment:
        os.environ.update(environment)
        settings = f"train={{steps: {SAVES}, batch_size: 2, sequence_length: 16, workers: 2, zero_stage: 2}}"
        compute = InProcess(wrap=partial(wrap, folder))
        workshop_in(folder).train(
            "model.size=base", settings, "checkpoint.every_steps=1", store=f"{BUCKET}/store", compute=compute
        )
        rows = [map(float, line.split()) for line in Path(folder, "times").read_text().splitlines()]
    pause, background, written, uploaded = map(statistics.median, zip(*rows, strict=True))
    print_table(
        f"Seconds for a checkpoint of BERT base, median of {SAVES}",
        ["", "Training stands still", "Until it is in the store"],
        [
            ["`save_checkpoint`, then upload", *[f"{written + uploaded:.2f}"] * 2],
            ["orchestrator", f"{pause:.2f}", f"{pause + background:.2f}"],
            ["Ratio", f"{(written + uploaded) / pause:.1f}", f"{(written + uploaded) / (pause + background):.1f}"],
        ],
    )


if __name__ == "__main__":
    main()
