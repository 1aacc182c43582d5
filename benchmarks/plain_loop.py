"""The baseline for time to accuracy: ResNet-18 and SGD in a plain PyTorch loop. Prints its top-1.

python -m benchmarks.plain_loop DATA bf16|fp16|fp32
"""

import os
import sys
from pathlib import Path

import torch
from torch.utils.data import DataLoader
from torchvision import datasets, models, transforms

EPOCHS, BATCH, SIZE = 5, 64, 128
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
WORKERS = min(os.cpu_count(), 12) if DEVICE == "cuda" else 1  # on a CPU the model needs the cores
DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": None}


def loader(folder, steps, shuffle):
    normalise = transforms.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
    transform = transforms.Compose([*steps, transforms.ToTensor(), normalise])
    images = datasets.ImageFolder(folder, transform)
    return DataLoader(images, BATCH, shuffle, num_workers=WORKERS, persistent_workers=True)


def main(data, precision):
    def logits(images):
        with torch.autocast(DEVICE, DTYPES[precision], enabled=precision != "fp32"):
            return model(images.to(DEVICE, memory_format=torch.channels_last)).float()

    torch.manual_seed(0)
    torch.backends.cudnn.benchmark = True
    crop = transforms.RandomResizedCrop(SIZE, scale=(0.35, 1))
    train = loader(Path(data, "train"), [crop, transforms.RandomHorizontalFlip()], shuffle=True)
    val = loader(Path(data, "val"), [transforms.Resize(146), transforms.CenterCrop(SIZE)], False)
    model = models.resnet18(num_classes=len(train.dataset.classes), zero_init_residual=True)
    model.to(DEVICE, memory_format=torch.channels_last)
    optimizer = torch.optim.SGD(model.parameters(), 0.1, 0.9, weight_decay=1e-4, nesterov=True)
    scheduler = torch.optim.lr_scheduler.OneCycleLR(
        optimizer, 0.1, total_steps=EPOCHS * len(train), pct_start=0.2, cycle_momentum=False
    )
    scaler = torch.amp.GradScaler(DEVICE, enabled=precision == "fp16")
    criterion = torch.nn.CrossEntropyLoss(label_smoothing=0.1)
    for _ in range(EPOCHS):
        for images, labels in train:
            optimizer.zero_grad()
            scaler.scale(criterion(logits(images), labels.to(DEVICE))).backward()
            scaler.step(optimizer)
            scaler.update()
            scheduler.step()
    model.eval()
    with torch.no_grad():
        hits = sum((logits(images).argmax(1).cpu() == labels).sum() for images, labels in val)
    print(100 * int(hits) / len(val.dataset))


if __name__ == "__main__":
    main(*sys.argv[1:])
