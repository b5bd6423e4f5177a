"""A detector in torchvision's convention, which finds what it is told. An image's first pixel says which it is."""

import torch
from torch import nn


class Told(nn.Module):
    def __init__(self, found):
        """`found` has for each image a list of [left, top, right, bottom, score, class]."""
        super().__init__()
        self.found = found

    def forward(self, images):
        rows = (self.found[round(float(image[0, 0, 0]) * 255)] for image in images)
        tables = (torch.tensor(each, dtype=torch.float64).view(-1, 6) for each in rows)
        return [{"boxes": each[:, :4], "scores": each[:, 4], "labels": each[:, 5].long()} for each in tables]
