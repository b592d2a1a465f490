"""Fine-tune ResNet-18 on small images, and distil it into a plain PyTorch CNN of three blocks.

accelerate launch recipes/images.py
accelerate launch recipes/images.py --data my_folder_of_ten_classes --output_dir runs/mine
"""

import torch
from torch import nn

from hf_distill.cli import run_recipe

CLASSES = 10
DEFAULTS = {
    "teacher": "microsoft/resnet-18",
    "data": "uoft-cs/cifar10",
    "image_size": 32,
    # The last block learns from the teacher's last two stages, whatever their sizes.
    "layer_map": [("2", 3), ("2", 4)],
    "hidden_weight": 2.0,
    "balance_losses": True,
    "output_dir": "runs/images",
}


def block(inputs: int, outputs: int) -> nn.Module:
    def convolution(channels: int) -> list[nn.Module]:
        return [nn.Conv2d(channels, outputs, 3, padding=1, bias=False), nn.BatchNorm2d(outputs), nn.ReLU(inplace=True)]

    return nn.Sequential(*convolution(inputs), nn.MaxPool2d(2), *convolution(outputs))


def student() -> nn.Module:
    """1.15 million parameters. Convolutions are faster with the channels last in memory."""
    torch.manual_seed(0)
    head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(256, CLASSES)
    network = nn.Sequential(block(3, 64), block(64, 128), block(128, 256), *head)
    return network.to(memory_format=torch.channels_last)


if __name__ == "__main__":
    run_recipe({**DEFAULTS, "student": student()}, __doc__)
