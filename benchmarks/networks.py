"""Small networks of the usual families. No kernel knows their shapes."""

import itertools

import torch
import torch.nn.functional as F
import transformers
from torch import nn


class FirstOutput(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, x):
        return self.model(x)[0]


def classifier(kind, **sizes):
    config = transformers.AutoConfig.for_model(kind, **sizes)
    return FirstOutput(transformers.AutoModelForImageClassification.from_config(config))


def lenet():
    return nn.Sequential(
        *(nn.Conv2d(1, 6, 5), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Conv2d(6, 16, 5), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Flatten(), nn.Linear(256, 120), nn.ReLU(), nn.Dropout(0.2), nn.Linear(120, 10)),
    )


def keyword_spotter(width=48):
    layers = [nn.Conv1d(40, width, 3)]
    for gap in (1, 2, 4):
        layers += [nn.Conv1d(width, width, 5, padding=2 * gap, dilation=gap, groups=width), nn.Conv1d(width, width, 1)]
        layers += [nn.BatchNorm1d(width), nn.ReLU()]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool1d(1), nn.Flatten(), nn.Linear(width, 12))


def waveform_classifier():
    """M5, from Dai et al., "Very deep convolutional neural networks for raw waveforms"."""
    layers = []
    for sizes in ((1, 32, 80, 16), (32, 32, 3), (32, 64, 3), (64, 64, 3)):
        layers += [nn.Conv1d(*sizes), nn.BatchNorm1d(sizes[1]), nn.ReLU(), nn.MaxPool1d(4)]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool1d(1), nn.Flatten(), nn.Linear(64, 35))


def image_generator():
    """A DCGAN's generator of 32x32 images."""
    layers = []
    for sizes in ((100, 256, 4), (256, 128, 4, 2, 1), (128, 64, 4, 2, 1)):
        layers += [nn.ConvTranspose2d(*sizes, bias=False), nn.BatchNorm2d(sizes[1]), nn.ReLU()]
    return nn.Sequential(*layers, nn.ConvTranspose2d(64, 3, 4, 2, 1), nn.Tanh())


class UNet(nn.Module):
    def __init__(self):
        super().__init__()
        pairs = (3, 16), (16, 32), (32, 64), (64, 32), (32, 16)
        self.stages = nn.ModuleList(
            nn.Sequential(nn.Conv2d(a, b, 3, padding=1), nn.GroupNorm(4, b), nn.SiLU()) for a, b in pairs
        )
        self.doublings = nn.ModuleList(nn.ConvTranspose2d(a, b, 2, 2) for a, b in pairs[3:])

    def forward(self, x):
        fine = self.stages[0](x)
        middle = self.stages[1](F.max_pool2d(fine, 2))
        x = self.stages[2](F.max_pool2d(middle, 2))
        for double, stage, skip in zip(self.doublings, self.stages[3:], (middle, fine)):
            x = stage(torch.cat([double(x), skip], 1))
        return F.interpolate(x, scale_factor=2, mode="bilinear")


def encoder():
    return nn.Sequential(*(nn.TransformerEncoderLayer(64, 4, 128, dropout=0.1, batch_first=True) for _ in range(2)))


def mlp(*widths):
    layers = [part for sizes in itertools.pairwise(widths) for part in (nn.Linear(*sizes), nn.Tanh())]
    return nn.Sequential(*layers[:-1])
