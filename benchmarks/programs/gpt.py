"""Train a character-level GPT on sentences from a toy grammar, then generate text."""

import math
import os
import random
import sys
import tempfile

import numpy as np
import torch
import torch.nn as nn
import torch.nn.functional as F

CONTEXT, WIDTH, HEADS, LAYERS, DROPOUT = 64, 96, 4, 3, 0.1
GRAMMAR = ["the my one", "old quick sleepy red", "fox robot sailor owl", "finds paints hides", "maps stones boats"]


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.norm1, self.norm2 = nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH)
        self.qkv = nn.Linear(WIDTH, 3 * WIDTH, bias=False)
        self.proj = nn.Linear(WIDTH, WIDTH)
        self.mlp = nn.Sequential(nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH))
        self.dropout = nn.Dropout(DROPOUT)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        B, T, C = x.size()
        q, k, v = (t.view(B, T, HEADS, -1).transpose(1, 2) for t in self.qkv(self.norm1(x)).split(C, dim=2))
        y = F.scaled_dot_product_attention(q, k, v, dropout_p=DROPOUT if self.training else 0.0, is_causal=True)
        x = x + self.dropout(self.proj(y.transpose(1, 2).contiguous().view(B, T, C)))
        return x + self.dropout(self.mlp(self.norm2(x)))


class GPT(nn.Module):
    def __init__(self, vocab_size: int) -> None:
        super().__init__()
        self.embed = nn.ModuleDict({"token": nn.Embedding(vocab_size, WIDTH), "position": nn.Embedding(CONTEXT, WIDTH)})
        self.blocks = nn.ModuleList(Block() for _ in range(LAYERS))
        self.norm = nn.LayerNorm(WIDTH)
        self.head = nn.Linear(WIDTH, vocab_size, bias=False)
        self.head.weight = self.embed.token.weight
        self.apply(self._init_weights)

    def _init_weights(self, module: nn.Module) -> None:
        if isinstance(module, (nn.Linear, nn.Embedding)):
            nn.init.normal_(module.weight, mean=0.0, std=0.02)
        if isinstance(module, nn.Linear) and module.bias is not None:
            nn.init.zeros_(module.bias)

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        x = self.embed.token(tokens) + self.embed.position(torch.arange(tokens.size(1), device=tokens.device))
        for block in self.blocks:
            x = block(x)
        return self.head(self.norm(x))

    @torch.no_grad()
    def generate(self, tokens: torch.Tensor, count: int, temperature: float = 0.8, top_k: int = 5) -> torch.Tensor:
        for _ in range(count):
            logits = self(tokens[:, -CONTEXT:])[:, -1, :] / temperature
            best, _ = torch.topk(logits, top_k)
            logits[logits < best[:, [-1]]] = float("-inf")
            tokens = torch.cat([tokens, torch.multinomial(F.softmax(logits, dim=-1), num_samples=1)], dim=1)
        return tokens


def batch_loss(model: GPT, data: torch.Tensor, device: str) -> torch.Tensor:
    starts = torch.randint(len(data) - CONTEXT, (16,))
    windows = torch.stack([data[i : i + CONTEXT + 1] for i in starts]).to(device)
    logits = model(windows[:, :-1])
    return F.cross_entropy(logits.view(-1, logits.size(-1)), windows[:, 1:].reshape(-1))


@torch.no_grad()
def evaluate(model: GPT, data: torch.Tensor, device: str) -> float:
    model.eval()
    losses = torch.zeros(4)
    for i in range(len(losses)):
        losses[i] = batch_loss(model, data, device).item()
    model.train()
    return losses.mean().item()


def main() -> None:
    steps = int(sys.argv[1]) if len(sys.argv) > 1 else 200
    random.seed(0)
    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    text = " ".join(" ".join(random.choice(words.split()) for words in GRAMMAR) + "." for _ in range(3000))
    chars = sorted(set(text))
    index = {char: i for i, char in enumerate(chars)}
    data = torch.tensor([index[char] for char in text], dtype=torch.long)
    train_data, val_data = data[:-8000], data[-8000:]

    model = GPT(len(chars)).to(device)
    print(f"{sum(p.numel() for p in model.parameters()):,} parameters")
    groups = [
        {"params": [p for p in model.parameters() if p.dim() >= 2], "weight_decay": 0.1},
        {"params": [p for p in model.parameters() if p.dim() < 2], "weight_decay": 0.0},
    ]
    optimizer = torch.optim.AdamW(groups, lr=3e-3, betas=(0.9, 0.95), fused=device == "cuda")
    tenth = max(1, steps // 10)
    scheduler = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: min((step + 1) / tenth, 0.55 + 0.45 * math.cos(math.pi * step / steps))
    )

    losses = []
    for step in range(1, steps + 1):
        loss = batch_loss(model, train_data, device)
        optimizer.zero_grad(set_to_none=True)
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        scheduler.step()
        losses.append(loss.item())
        if step % tenth == 0:
            print(f"step {step}: train {loss:.4f}, val {evaluate(model, val_data, device):.4f}, grad norm {norm:.2f}")

    with tempfile.TemporaryDirectory() as directory:
        path = os.path.join(directory, "ckpt.pt")
        torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict(), "chars": chars}, path)
        checkpoint = torch.load(path, map_location=device)
    model = GPT(len(checkpoint["chars"])).to(device).eval()
    model.load_state_dict(checkpoint["model"])
    prompt = torch.tensor([[index[char] for char in "the "]], device=device)
    print("".join(chars[i] for i in model.generate(prompt, 100)[0].tolist()))
    print(f"loss {np.mean(losses[:tenth]):.4f} -> {np.mean(losses[-tenth:]):.4f}")


if __name__ == "__main__":
    main()
