"""Trains a small convolutional network on scikit-learn's 8x8 handwritten digits, in a few seconds.

pip install scikit-learn
python examples/digits_cnn.py
"""

from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import pelton as pt
from pelton import Tensor, nn
from pelton.nn import functional as F

EPOCHS = 8
BATCH = 32


def load_data() -> list[Tensor]:
    """The images for training and those held out, and then the labels of each."""
    digits = load_digits()
    images = (digits.images[:, None] / 16).astype("float32")
    parts = train_test_split(images, digits.target, test_size=0.25, stratify=digits.target, random_state=0)
    return [pt.asarray(part) for part in parts]


def convolution(inputs: int, outputs: int) -> nn.Module:
    return nn.Sequential(nn.Conv2d(inputs, outputs, 3, padding=1, bias=False), nn.BatchNorm2d(outputs), nn.ReLU())


def make_model() -> nn.Module:
    return nn.Sequential(
        convolution(1, 16),
        convolution(16, 32),
        nn.MaxPool2d(2),
        convolution(32, 64),
        nn.MaxPool2d(2),
        nn.Flatten(),
        nn.Dropout(0.2),
        nn.Linear(64 * 2 * 2, 10),
    )


def train(model: nn.Module, images: Tensor, labels: Tensor) -> None:
    steps = len(images) // BATCH
    optimizer = pt.optim.AdamW(model.parameters())
    schedule = pt.optim.lr_scheduler.OneCycleLR(optimizer, max_lr=0.01, epochs=EPOCHS, steps_per_epoch=steps)
    model.train()
    for epoch in range(1, EPOCHS + 1):
        losses = []
        for batch in pt.randperm(len(images))[: steps * BATCH].reshape(steps, BATCH):
            loss = F.cross_entropy(model(images[batch]), labels[batch], label_smoothing=0.1)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            schedule.step()
            losses.append(loss.detach())
        print(f"epoch {epoch}: loss {pt.stack(losses).mean().item():.3f}")


@pt.no_grad()
def accuracy(model: nn.Module, images: Tensor, labels: Tensor) -> float:
    model.eval()
    return float((model(images).argmax(axis=1) == labels).sum()) / len(labels)


def main(seed: int = 0) -> None:
    pt.manual_seed(seed)
    train_images, test_images, train_labels, test_labels = load_data()
    model = make_model()
    train(model, train_images, train_labels)
    print(f"held-out accuracy: {accuracy(model, test_images, test_labels):.1%}")


if __name__ == "__main__":
    main()
