"""A classifier of texts that are numbers. It keeps a journal of what it scores, and misbehaves on request."""

import builtins
import os
import sys
import time
from pathlib import Path

import torch

classes = ["even", "odd"]


def preprocess(text):
    return torch.tensor([float(text)])


def scripted_logits(numbers, wrong_on):
    """Return logits that are wrong on multiples of `wrong_on`, and vary with the batch size as a real model's do."""
    odd = (numbers % 2 == 1) | (numbers % wrong_on == 0)
    return torch.cat([torch.zeros_like(numbers), (odd * 2 - 1) * (1 + numbers % 7 + len(numbers) / 1000)], dim=1)


class Scripted(torch.nn.Module):
    def __init__(
        self, journal=None, hold_from=None, gate=None, fault=None, on_rank=0, pause_s=0, wrong_on=10, slow_until=None
    ):
        super().__init__()
        vars(self).update(
            journal=journal,
            hold_from=hold_from,
            gate=gate,
            fault=fault,
            on_rank=on_rank,
            pause_s=pause_s,
            wrong_on=wrong_on,
            slow_until=slow_until,
        )
        print(f"built; an earlier job left its mark: {hasattr(builtins, 'mark')}")
        builtins.mark = True

    def forward(self, numbers):
        if int(os.environ.get("RANK", 0)) == self.on_rank:
            time.sleep(self.pause_s)
            self.misbehave()
        if self.slow_until and not Path(self.slow_until).exists():
            time.sleep(0.5)
        while self.gate and numbers.max() >= self.hold_from and not Path(self.gate).exists():
            time.sleep(0.02)
        if self.journal:
            with Path(self.journal).open("a") as journal:
                journal.write("".join(f"{int(number)}\n" for number in numbers))
        return scripted_logits(numbers, self.wrong_on)

    def misbehave(self):
        match self.fault:
            case "raise":
                raise ZeroDivisionError("the scripted fault")
            case "exit":
                sys.exit("the scripted exit")
            case "crash":
                if os.fork() == 0:  # as a DataLoader's worker would, this child holds the rank's sockets
                    time.sleep(600)
                print("the last words", end="", file=sys.stderr, flush=True)
                os._exit(3)
            case "hang":
                time.sleep(600)
            case "hog":
                torch.empty(2**60, dtype=torch.uint8)
