"""The baseline for fine-tuning: timm and AdamW in a plain PyTorch loop. Prints its top-1.

python -m benchmarks.plain_finetune DATA MODEL EPOCHS SIZE LR
"""

import sys
from pathlib import Path

import timm
import torch
from torch.utils.data import DataLoader
from torchvision import datasets, transforms

BATCH = 32
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
BF16 = DEVICE == "cuda" or torch.cpu._is_avx512_bf16_supported()


def main(data, name, epochs, size, lr):
    def loader(split, *augment):
        normalise = transforms.Normalize(inputs["mean"], inputs["std"])
        steps = [transforms.Resize((size, size)), *augment, transforms.ToTensor(), normalise]
        images = datasets.ImageFolder(Path(data, split), transforms.Compose(steps))
        return DataLoader(images, BATCH, shuffle=split == "train")

    def logits(images):
        with torch.autocast(DEVICE, torch.bfloat16, enabled=BF16):
            return model(images.to(DEVICE, memory_format=torch.channels_last)).float()

    torch.manual_seed(0)
    classes = len(list(Path(data, "train").iterdir()))
    model = timm.create_model(name, pretrained=True, num_classes=classes)
    model.to(DEVICE, memory_format=torch.channels_last)
    inputs = model.pretrained_cfg
    train, val = loader("train", transforms.RandomHorizontalFlip()), loader("val")
    optimizer = torch.optim.AdamW(model.parameters(), lr, weight_decay=0.05, fused=True)
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, lr, epochs * len(train))
    criterion = torch.nn.CrossEntropyLoss(label_smoothing=0.1)
    for _ in range(epochs):
        for images, labels in train:
            optimizer.zero_grad()
            criterion(logits(images), labels.to(DEVICE)).backward()
            optimizer.step()
            scheduler.step()
    model.eval()
    with torch.no_grad():
        hits = sum((logits(images).argmax(1).cpu() == labels).sum() for images, labels in val)
    print(100 * int(hits) / len(val.dataset))


if __name__ == "__main__":
    data, name, epochs, size, lr = sys.argv[1:]
    main(data, name, int(epochs), int(size), float(lr))
