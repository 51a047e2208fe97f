"""Train a small ResNet to classify noisy textures, with augmentation on tensors."""

import os
import sys
import tempfile

import numpy as np
import torch
import torch.nn as nn
import torch.nn.functional as F
from torch.utils.data import DataLoader, Dataset

CLASSES, SIZE = 10, 32


class Textures(Dataset):
    def __init__(self, count: int, train: bool) -> None:
        generator = torch.Generator().manual_seed(1 if train else 2)
        self.train = train
        self.labels = torch.randint(CLASSES, (count,), generator=generator)
        axis = torch.linspace(0, 2 * torch.pi, SIZE)
        grid = torch.stack(torch.meshgrid(axis, axis, indexing="ij"))
        frequency = (2 + self.labels // 2).view(-1, 1, 1)
        phase = 2 * torch.pi * torch.rand(count, 1, 1, generator=generator)
        waves = torch.sin(frequency * grid[self.labels % 2] + phase).unsqueeze(1)
        images = waves + 2.0 * torch.randn(count, 3, SIZE, SIZE, generator=generator)
        self.images = (images - images.mean(dim=(0, 2, 3), keepdim=True)) / images.std(dim=(0, 2, 3), keepdim=True)

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        image = self.images[index]
        if self.train:
            top, left, row, col = torch.randint(0, 9, (4,)).tolist()
            image = F.pad(image, (4, 4, 4, 4), mode="reflect")[:, top : top + SIZE, left : left + SIZE].clone()
            image[:, 3 * row : 3 * row + 8, 3 * col : 3 * col + 8] = 0
            if torch.rand(1) < 0.5:
                image = image.flip(-1)
        return image, int(self.labels[index])


class BasicBlock(nn.Module):
    def __init__(self, inputs: int, outputs: int, stride: int = 1) -> None:
        super().__init__()
        self.conv1 = nn.Conv2d(inputs, outputs, 3, stride, padding=1, bias=False)
        self.bn1 = nn.BatchNorm2d(outputs)
        self.conv2 = nn.Conv2d(outputs, outputs, 3, padding=1, bias=False)
        self.bn2 = nn.BatchNorm2d(outputs)
        self.shortcut = nn.Identity()
        if stride != 1 or inputs != outputs:
            self.shortcut = nn.Sequential(nn.Conv2d(inputs, outputs, 1, stride, bias=False), nn.BatchNorm2d(outputs))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        out = F.relu(self.bn1(self.conv1(x)), inplace=True)
        out = self.bn2(self.conv2(out))
        out += self.shortcut(x)
        return F.relu(out)


class ResNet(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.stem = nn.Sequential(
            nn.Conv2d(3, 16, 3, padding=1, bias=False), nn.BatchNorm2d(16), nn.ReLU(inplace=True), nn.MaxPool2d(3, 2, 1)
        )
        self.layers = nn.Sequential(BasicBlock(16, 16), BasicBlock(16, 32, 2), BasicBlock(32, 64, 2))
        self.pool = nn.AdaptiveAvgPool2d(1)
        self.fc = nn.Linear(64, CLASSES)
        for module in self.modules():
            if isinstance(module, nn.Conv2d):
                nn.init.kaiming_normal_(module.weight, mode="fan_out", nonlinearity="relu")

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.fc(torch.flatten(self.pool(self.layers(self.stem(x))), 1))


def evaluate(model: nn.Module, loader: DataLoader, device: torch.device) -> tuple[float, float]:
    model.eval()
    top1 = top3 = 0
    with torch.no_grad():
        for images, labels in loader:
            hits = model(images.to(device)).topk(3, dim=1).indices.eq(labels.to(device).view(-1, 1))
            top1 += hits[:, 0].sum().item()
            top3 += hits.any(dim=1).sum().item()
    return top1 / len(loader.dataset), top3 / len(loader.dataset)


def main() -> None:
    steps = int(sys.argv[1]) if len(sys.argv) > 1 else 300
    torch.manual_seed(0)
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    train_loader = DataLoader(Textures(4096, True), batch_size=64, shuffle=True, pin_memory=device.type == "cuda")
    test_loader = DataLoader(Textures(512, False), batch_size=128)
    model = ResNet().to(device)
    criterion = nn.CrossEntropyLoss()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9, weight_decay=5e-4, nesterov=True)
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, max_lr=0.1, total_steps=steps)

    losses = []
    while len(losses) < steps:
        model.train()
        for images, labels in train_loader:
            images, labels = images.to(device, non_blocking=True), labels.to(device, non_blocking=True)
            optimizer.zero_grad()
            loss = criterion(model(images), labels)
            loss.backward()
            optimizer.step()
            scheduler.step()
            losses.append(loss.item())
            if len(losses) == steps:
                break
        top1, _ = evaluate(model, test_loader, device)
        print(f"step {len(losses)}: loss {losses[-1]:.4f}, top-1 {top1:.1%}, lr {scheduler.get_last_lr()[0]:.4f}")

    with tempfile.TemporaryDirectory() as directory:
        path = os.path.join(directory, "resnet.pth")
        torch.save(model.state_dict(), path)
        restored = ResNet().to(device)
        restored.load_state_dict(torch.load(path, map_location=device))
    top1, top3 = evaluate(restored, test_loader, device)
    print(f"restored model: top-1 {top1:.1%}, top-3 {top3:.1%}")
    tenth = max(1, steps // 10)
    print(f"loss {np.mean(losses[:tenth]):.4f} -> {np.mean(losses[-tenth:]):.4f}")


if __name__ == "__main__":
    main()
