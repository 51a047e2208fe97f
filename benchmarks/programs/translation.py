"""Train nn.Transformer to translate a toy language (other words, reverse order), then decode greedily."""

import math
import random
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
import torch.nn as nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, Dataset, random_split

PAD, BOS, EOS = 0, 1, 2
VOCAB, WIDTH, MAX_LENGTH = 24, 64, 12
Pair = tuple[torch.Tensor, torch.Tensor]


class SentencePairs(Dataset):
    def __init__(self, count: int) -> None:
        rng = random.Random(0)
        words = list(range(EOS + 1, VOCAB))
        self.lexicon = dict(zip(words, rng.sample(words, len(words)), strict=True))
        self.sentences = [rng.choices(words, k=rng.randint(3, MAX_LENGTH - 2)) for _ in range(count)]

    def __len__(self) -> int:
        return len(self.sentences)

    def __getitem__(self, index: int) -> Pair:
        source = self.sentences[index]
        target = [self.lexicon[word] for word in reversed(source)]
        return torch.tensor([*source, EOS]), torch.tensor([BOS, *target, EOS])


def collate(batch: list[Pair]) -> Pair:
    sources, targets = zip(*batch, strict=True)
    return (
        pad_sequence(sources, batch_first=True, padding_value=PAD),
        pad_sequence(targets, batch_first=True, padding_value=PAD),
    )


class Embedding(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.tokens = nn.Embedding(VOCAB, WIDTH, padding_idx=PAD)
        angles = torch.outer(torch.arange(MAX_LENGTH), 10000 ** (-torch.arange(0, WIDTH, 2) / WIDTH))
        positions = torch.zeros(MAX_LENGTH, WIDTH)
        positions[:, 0::2] = torch.sin(angles)
        positions[:, 1::2] = torch.cos(angles)
        self.register_buffer("positions", positions.unsqueeze(0), persistent=False)
        self.tokens.weight.data.uniform_(-0.1, 0.1)

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        return self.tokens(tokens) * math.sqrt(WIDTH) + self.positions[:, : tokens.size(1)]


class Translator(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.source, self.target = Embedding(), Embedding()
        self.transformer = nn.Transformer(
            WIDTH, nhead=4, num_encoder_layers=2, num_decoder_layers=2, dim_feedforward=128, batch_first=True
        )
        self.generator = nn.Linear(WIDTH, VOCAB)

    def forward(self, source: torch.Tensor, target: torch.Tensor) -> torch.Tensor:
        length = target.size(1)
        hidden = self.transformer(
            self.source(source),
            self.target(target),
            tgt_mask=torch.triu(torch.ones(length, length, dtype=torch.bool, device=target.device), diagonal=1),
            src_key_padding_mask=source == PAD,
            tgt_key_padding_mask=target == PAD,
            memory_key_padding_mask=source == PAD,
        )
        return self.generator(hidden)

    @torch.no_grad()
    def translate(self, source: torch.Tensor) -> torch.Tensor:
        padding = source.eq(PAD)
        memory = self.transformer.encoder(self.source(source), src_key_padding_mask=padding)
        output = source.new_full((source.size(0), 1), BOS)
        finished = torch.zeros(source.size(0), dtype=torch.bool, device=source.device)
        while output.size(1) < MAX_LENGTH and not finished.all():
            mask = nn.Transformer.generate_square_subsequent_mask(output.size(1), device=source.device)
            hidden = self.transformer.decoder(self.target(output), memory, mask, memory_key_padding_mask=padding)
            token = self.generator(hidden[:, -1]).argmax(dim=-1).masked_fill(finished, PAD)
            output = torch.cat([output, token.unsqueeze(1)], dim=1)
            finished |= token == EOS
        return output


def main() -> None:
    steps = int(sys.argv[1]) if len(sys.argv) > 1 else 400
    torch.manual_seed(0)
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    train_set, test_set = random_split(SentencePairs(8128), [8000, 128], generator=torch.Generator().manual_seed(0))
    loader = DataLoader(train_set, batch_size=32, shuffle=True, drop_last=True, collate_fn=collate)
    model = Translator().to(device)
    criterion = nn.CrossEntropyLoss(ignore_index=PAD, label_smoothing=0.1)
    optimizer = torch.optim.Adam(model.parameters(), lr=3e-3, betas=(0.9, 0.98), eps=1e-9)
    losses, tenth = [], max(1, steps // 10)
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda i: min((i + 1) / tenth, 1.1 - i / steps))

    while len(losses) < steps:
        for source, target in loader:
            source, target = source.to(device), target.to(device)
            logits = model(source, target[:, :-1])
            loss = criterion(logits.transpose(1, 2), target[:, 1:])
            optimizer.zero_grad()
            loss.backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            scheduler.step()
            losses.append(loss.item())
            if len(losses) % tenth == 0:
                print(f"step {len(losses)}: loss {np.mean(losses[-tenth:]):.4f}")
            if len(losses) == steps:
                break

    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory) / "translator.pt"
        torch.save({"model": model.state_dict(), "scheduler": scheduler.state_dict(), "step": steps}, path)
        model = Translator().to(device).eval()
        model.load_state_dict(torch.load(path, map_location=device)["model"])
    source, target = (t.to(device) for t in next(iter(DataLoader(test_set, batch_size=128, collate_fn=collate))))
    with torch.no_grad():
        correct = model(source, target[:, :-1]).argmax(dim=-1) == target[:, 1:]
    print(f"token accuracy {correct[target[:, 1:] != PAD].float().mean().item():.1%}")
    for expected, decoded in zip(target[:3], model.translate(source[:3]), strict=True):
        print(f"expected {expected[expected > EOS].tolist()}, decoded {decoded[decoded > EOS].tolist()}")
    print(f"loss {np.mean(losses[:tenth]):.4f} -> {np.mean(losses[-tenth:]):.4f}")


if __name__ == "__main__":
    main()
