"""`pelton demo`: a character-level GPT learns a text for a while, and then writes some of its own."""

import time

import pelton as pt
from pelton import Tensor
from pelton._demo import text
from pelton._demo.model import CONTEXT, GPT
from pelton._terminal.progress import Progress
from pelton.nn import functional as F

BATCH = 16
PEAK_RATE = 4e-3
WARMUP_STEPS = 30
# With more passes over its text than this, the model only learns it by heart.
MAX_PASSES = 12
MAX_HELD_OUT = 32_768
TEMPERATURE = 0.7


def run(path: str | None, seconds: float, length: int, seed: int) -> None:
    characters, source = text.python_reference() if path is None else text.read(path)
    alphabet, numbers = text.tokenize(characters)
    tokens = pt.asarray(numbers)
    split = len(characters) - min(len(characters) // 10, MAX_HELD_OUT)
    training, held_out = tokens[:split], tokens[split:]

    pt.manual_seed(seed)
    model = GPT(len(alphabet))
    size = sum(weight.numel() for weight in model.parameters())
    build = pt.build_info()
    print(f"Text:  {len(characters):,} characters of {source}")
    print(f"Model: a GPT with {size:,} parameters; threads: {build['threads']}, instructions: {build['isa']}")

    paragraph = characters.rfind("\n\n", 0, split)
    prompt = training[: paragraph + 2 if paragraph >= 0 else split][-CONTEXT:]
    before = mean_loss(model, held_out)
    try:
        train(model, training, seconds)
    finally:
        # Ctrl-C ends the training, but still shows what has been learned.
        print(f"\nHeld-out loss: {before:.3f} before, {mean_loss(model, held_out):.3f} after (nats per character)")
        print("\nSample:\n" + "".join(alphabet[token] for token in sample(model, prompt, length)))


def loss_at(model: GPT, tokens: Tensor, starts: Tensor) -> Tensor:
    """The mean loss of predicting each next token, in the windows that begin at `starts`."""
    windows = tokens[starts[:, None] + pt.arange(CONTEXT + 1)].astype(pt.int64)
    logits = model(windows[:, :-1])
    return F.cross_entropy(logits.reshape(-1, logits.shape[-1]), windows[:, 1:].reshape(-1))


def train(model: GPT, tokens: Tensor, seconds: float) -> None:
    """The schedule follows the clock, so that a slow machine also ends with a settled model."""
    optimizer = pt.optim.AdamW(model.parameters(), betas=(0.8, 0.99), weight_decay=0.2)

    @pt.jit
    def step() -> Tensor:
        loss = loss_at(model, tokens, pt.randint(0, len(tokens) - CONTEXT, (BATCH,)))
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss

    max_steps = MAX_PASSES * len(tokens) / (BATCH * CONTEXT)
    start, steps, done, elapsed = time.monotonic(), 0, 0.0, 0.0
    recent_loss = None
    with Progress() as progress:
        while done < 1:
            optimizer.param_groups[0]["lr"] = PEAK_RATE * min((steps + 1) / WARMUP_STEPS, 1 - done)
            loss = step().item()
            recent_loss = loss if recent_loss is None else 0.9 * recent_loss + 0.1 * loss
            steps, elapsed = steps + 1, time.monotonic() - start
            done = min(max(elapsed / seconds, steps / max_steps), 1)
            speed = steps * BATCH * CONTEXT / max(elapsed, 1e-3)
            progress.show(done, f"step {steps}, loss {recent_loss:.2f}, {speed:,.0f} chars/s")
    if elapsed < seconds:
        print(f"Stopped after {MAX_PASSES} passes over the text, as more would only learn it by heart.")


@pt.no_grad()
def mean_loss(model: GPT, tokens: Tensor) -> float:
    starts = pt.arange(0, len(tokens) - CONTEXT, CONTEXT)
    batches = (starts[first : first + BATCH] for first in range(0, len(starts), BATCH))
    return float(sum(loss_at(model, tokens, batch) * len(batch) for batch in batches)) / len(starts)


@pt.no_grad()
def sample(model: GPT, prompt: Tensor, length: int) -> list[int]:
    @pt.jit(dynamic={"context": {0: "length"}})
    def draw(context: Tensor) -> Tensor:
        return pt.multinomial(F.softmax(model(context[None])[0, -1] / TEMPERATURE, dim=-1), 1)

    tokens = prompt.astype(pt.int64)
    for _ in range(length):
        tokens = pt.concat([tokens, draw(tokens[-CONTEXT:])])
    written: list[int] = tokens[len(prompt) :].tolist()
    return written
