"""Trains the digits' CNN with DDP on the input `images`. It keeps each epoch's weights, and resumes after a fault."""

import argparse
import os
import signal
from typing import Any

import digits_cnn
import numpy as np
import safetensors.torch
import torch
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, Subset

from muster_workers import rank

BATCH = 60  # over all ranks
HELD_OUT = 180


def collate(rows: list[dict[str, Any]]) -> tuple[torch.Tensor, torch.Tensor]:
    images = torch.tensor(np.stack([row["file"] for row in rows]))[:, None] / 255
    return images, torch.tensor([int(row["label"]) for row in rows])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=4)
    parser.add_argument("--kill-in-epochs", type=int, nargs="*", default=[], help="To see it recover: one an attempt.")
    options = parser.parse_args()
    kill_in = options.kill_in_epochs[int(os.environ.get("TORCHELASTIC_RESTART_COUNT", 0)) :][:1]

    rank.init()
    device, images = rank.device(), rank.dataset("images")
    training = Subset(images, range(HELD_OUT, len(images)))
    sampler = DistributedSampler(training)
    batches = DataLoader(training, BATCH // rank.world_size(), sampler=sampler, collate_fn=collate, num_workers=1)
    held_out = DataLoader(Subset(images, rank.share(range(HELD_OUT))), BATCH, collate_fn=collate)

    torch.manual_seed(0)
    network = digits_cnn.build().to(device)
    optimizer, first_epoch, best = torch.optim.Adam(network.parameters(), 1e-2), 1, 0.0
    if saved := rank.load_checkpoint():
        network.load_state_dict(saved["network"])
        optimizer.load_state_dict(saved["optimizer"])
        first_epoch, best = saved["epoch"] + 1, saved["best"]
        rank.print_once(f"Resuming at epoch {first_epoch}")
    model = nn.parallel.DistributedDataParallel(network)

    for epoch in range(first_epoch, options.epochs + 1):
        sampler.set_epoch(epoch)
        for step, (pixels, labels) in enumerate(batches, (epoch - 1) * len(batches) + 1):
            optimizer.zero_grad()
            loss = nn.functional.cross_entropy(model(pixels.to(device)), labels.to(device))
            loss.backward()
            optimizer.step()
            rank.log(step, loss=loss)
            rank.progress(step, options.epochs * len(batches))
            if epoch in kill_in and step % len(batches) == 5 and rank.rank() == rank.world_size() - 1:
                os.kill(os.getpid(), signal.SIGKILL)

        with torch.no_grad():
            right = sum(int((network(x.to(device)).argmax(1).cpu() == y).sum()) for x, y in held_out)
        accuracy = rank.all_reduce(right) / HELD_OUT
        rank.log(step, accuracy=accuracy)
        if rank.is_main():
            if accuracy > best:
                best = accuracy
                rank.save_checkpoint(network.state_dict(), name="best")
            rank.save_artifact(f"epoch{epoch}.safetensors", safetensors.torch.save(network.state_dict()))
            state = {"network": network.state_dict(), "optimizer": optimizer.state_dict()}
            rank.save_checkpoint(state | {"epoch": epoch, "best": best})
    rank.print_once(f"Best accuracy on held-out images: {best:.3f}")
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main()
