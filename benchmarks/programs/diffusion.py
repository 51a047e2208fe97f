"""Train a DDPM U-Net on images of discs, then sample from the moving average of its weights."""

import copy
import math
import os
import sys
import tempfile

import numpy as np
import torch
import torch.nn as nn
import torch.nn.functional as F
from torch.utils.data import DataLoader, RandomSampler, TensorDataset

SIZE, TIMESTEPS, TIME_DIM, BATCH = 16, 100, 64, 32


class ResBlock(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.first = nn.Sequential(nn.GroupNorm(4, inputs), nn.SiLU(), nn.Conv2d(inputs, outputs, 3, padding=1))
        self.second = nn.Sequential(nn.GroupNorm(4, outputs), nn.SiLU(), nn.Conv2d(outputs, outputs, 3, padding=1))
        self.time = nn.Linear(TIME_DIM, outputs)
        self.skip = nn.Conv2d(inputs, outputs, 1) if inputs != outputs else nn.Identity()

    def forward(self, x: torch.Tensor, time: torch.Tensor) -> torch.Tensor:
        return self.skip(x) + self.second(self.first(x) + self.time(F.silu(time))[:, :, None, None])


class Attention(nn.Module):
    def __init__(self, channels: int, heads: int = 2) -> None:
        super().__init__()
        self.heads = heads
        self.norm = nn.GroupNorm(4, channels)
        self.qkv = nn.Conv2d(channels, 3 * channels, 1)
        self.proj = nn.Conv2d(channels, channels, 1)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        b, _, h, w = x.shape
        q, k, v = self.qkv(self.norm(x)).reshape(b, 3, self.heads, -1, h * w).unbind(1)
        weights = (torch.einsum("bhdi,bhdj->bhij", q, k) * q.shape[2] ** -0.5).softmax(dim=-1)
        return x + self.proj(torch.einsum("bhij,bhdj->bhdi", weights, v).reshape_as(x))


class UNet(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("frequencies", torch.exp(-math.log(10000) * torch.linspace(0, 1, TIME_DIM // 2)))
        self.time = nn.Sequential(nn.Linear(TIME_DIM, TIME_DIM), nn.SiLU(), nn.Linear(TIME_DIM, TIME_DIM))
        self.stem = nn.Conv2d(1, 16, 3, padding=1)
        self.down1, self.down2 = ResBlock(16, 16), ResBlock(16, 32)
        self.middle, self.attention = ResBlock(32, 32), Attention(32)
        self.upsample = nn.ConvTranspose2d(32, 32, 4, stride=2, padding=1)
        self.up2, self.up1 = ResBlock(64, 16), ResBlock(32, 16)
        self.head = nn.Sequential(nn.GroupNorm(4, 16), nn.SiLU(), nn.Conv2d(16, 1, 3, padding=1))

    def forward(self, x: torch.Tensor, t: torch.Tensor) -> torch.Tensor:
        angles = t.float()[:, None] * self.frequencies[None, :]
        time = self.time(torch.cat([angles.sin(), angles.cos()], dim=-1))
        skip1 = self.down1(self.stem(x), time)
        skip2 = self.down2(F.avg_pool2d(skip1, 2), time)
        x = self.attention(self.middle(F.avg_pool2d(skip2, 2), time))
        x = self.up2(torch.cat([self.upsample(x), skip2], dim=1), time)
        x = F.interpolate(x, scale_factor=2, mode="nearest")
        return self.head(self.up1(torch.cat([x, skip1], dim=1), time))


def make_discs(count: int) -> torch.Tensor:
    rng = np.random.default_rng(0)
    rows, cols = np.mgrid[:SIZE, :SIZE]
    y, x = rng.uniform(5, SIZE - 5, (2, count, 1, 1, 1))
    inside = np.hypot(rows - y, cols - x) < rng.uniform(3, 5, (count, 1, 1, 1))
    return torch.from_numpy(inside).float() * 2 - 1


@torch.no_grad()
def sample(model: UNet, betas: torch.Tensor, count: int) -> torch.Tensor:
    alpha_bars = torch.cumprod(1 - betas, dim=0)
    variances = betas * (1 - F.pad(alpha_bars[:-1], (1, 0), value=1.0)) / (1 - alpha_bars)
    x = torch.randn(count, 1, SIZE, SIZE, device=betas.device)
    for t in reversed(range(TIMESTEPS)):
        noise = model(x, torch.full((count,), t, dtype=torch.long, device=x.device))
        mean = (x - betas[t] / torch.sqrt(1 - alpha_bars[t]) * noise) * torch.rsqrt(1 - betas[t])
        x = mean + variances[t].sqrt() * torch.randn_like(x)
    return x.clamp(-1, 1)


def main() -> None:
    steps = int(sys.argv[1]) if len(sys.argv) > 1 else 300
    torch.manual_seed(0)
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    dataset = TensorDataset(make_discs(2048))
    loader = DataLoader(dataset, BATCH, sampler=RandomSampler(dataset, replacement=True, num_samples=steps * BATCH))
    betas = torch.linspace(1e-3, 0.15, TIMESTEPS, device=device)
    alpha_bars = torch.cumprod(1 - betas, dim=0)
    model = UNet().to(device)
    ema = copy.deepcopy(model).eval().requires_grad_(False)
    optimizer = torch.optim.Adam(model.parameters(), lr=3e-3)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, T_max=steps, eta_min=1e-4)

    losses, tenth = [], max(1, steps // 10)
    for step, (images,) in enumerate(loader, start=1):
        images = images.to(device)
        t = torch.randint(0, TIMESTEPS, (images.size(0),), device=device)
        noise = torch.randn_like(images)
        alpha_bar = alpha_bars.gather(0, t).view(-1, 1, 1, 1)
        loss = F.mse_loss(model(alpha_bar.sqrt() * images + (1 - alpha_bar).sqrt() * noise, t), noise)
        optimizer.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), max_norm=1.0)
        optimizer.step()
        scheduler.step()
        decay = min(0.995, step / (step + 9))
        for average, parameter in zip(ema.parameters(), model.parameters(), strict=True):
            average.data.mul_(decay).add_(parameter.data, alpha=1 - decay)
        losses.append(loss.item())
        if step % tenth == 0:
            print(f"step {step}: loss {np.mean(losses[-tenth:]):.4f}")

    with tempfile.TemporaryDirectory() as directory:
        path = os.path.join(directory, "ddpm.pt")
        torch.save({"model": model.state_dict(), "ema": ema.state_dict(), "betas": betas}, path)
        checkpoint = torch.load(path, map_location=device, weights_only=True)
    model.load_state_dict(checkpoint["ema"])
    images = sample(model.eval(), checkpoint["betas"], 4)
    for row in images.permute(2, 1, 0, 3).flatten(1).add(1).mul(2).round().to(torch.uint8).cpu().numpy():
        print("".join(" .:o#"[level] for level in row))
    print(f"loss {np.mean(losses[:tenth]):.4f} -> {np.mean(losses[-tenth:]):.4f}")


if __name__ == "__main__":
    main()
