"""The loop that trains: its schedule, its progress, and the checkpoints from which it goes on."""

import hashlib
import signal
import threading
import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Protocol

import pelton as pt
from pelton._terminal.progress import Progress
from pelton.errors import ExecutionError, InvalidValueError

CHECKPOINT = "checkpoint.safetensors"
_CHECKPOINT_SECONDS = 20
# A large checkpoint is written less often, so that saving takes no more than this share of the time.
_CHECKPOINT_SHARE = 0.03
_WARM_UP = 0.1
_LOSSES_SHOWN = 20


class Job(Protocol):
    """A model and its data. A step depends on nothing but the weights, the optimizer's state and its batch."""

    module: pt.nn.Module
    optimizer: pt.optim.Optimizer
    # Those of all epochs, in order.
    batches: list[Any]

    def prepare(self) -> None:
        """Sets the weights from which training starts."""

    def step(self, batch: Any) -> tuple[float, int]:
        """Trains on the batch, and gives its loss and its number of tokens."""

    def evaluate(self) -> str:
        """How good the model is now, in a few words."""

    def check_output(self, folder: Path) -> None:
        """Refuses a folder that `save` must not write to."""

    def save(self, folder: Path) -> None:
        """Writes the model."""


def train(job: Job, folder: Path, recipe: object) -> None:
    """The `repr` of the recipe tells this job from any other, so that no checkpoint of another is resumed."""
    checkpoint, identity = folder / CHECKPOINT, hashlib.sha256(ascii(recipe).encode()).hexdigest()
    rates = [group["lr"] for group in job.optimizer.param_groups]
    weights = {name: weight for name, weight in job.module.named_parameters() if weight.requires_grad}
    if checkpoint.exists():
        state = pt.load(checkpoint)
        if state.get("identity") != identity:
            raise InvalidValueError(
                f"{checkpoint} is from another model, data or options; remove it, or choose another folder"
            )
        job.module.load_state_dict(state["weights"], strict=False)
        job.optimizer.load_state_dict(state["optimizer"])
        first, before = state["step"], state["before"]
        print(f"Resuming at step {first + 1} of {len(job.batches)}")
    else:
        job.prepare()
        first, before = 0, job.evaluate()
    print(f"Before: {before}")

    def save_checkpoint(step: int) -> None:
        progress = {"identity": identity, "step": step, "before": before}
        pt.save(progress | {"weights": weights, "optimizer": job.optimizer.state_dict()}, checkpoint)

    count, losses, tokens = len(job.batches), deque[float](maxlen=_LOSSES_SHOWN), 0
    began = time.monotonic()
    due = began + _CHECKPOINT_SECONDS
    with Progress() as bar, _deferred_interrupt() as is_interrupted:
        for step in range(first, count):
            share = min((step + 1) / max(_WARM_UP * count, 1), (count - step) / ((1 - _WARM_UP) * count), 1)
            for group, rate in zip(job.optimizer.param_groups, rates, strict=True):
                group["lr"] = rate * share
            loss, own_tokens = job.step(job.batches[step])
            if not loss < float("inf"):
                raise ExecutionError(f"the loss became {loss} at step {step + 1}; try a lower --learning-rate")
            losses.append(loss)
            tokens, now = tokens + own_tokens, time.monotonic()
            left = (now - began) / (step + 1 - first) * (count - step - 1)
            speed = f"{tokens / (now - began):,.0f} tokens/s"
            bar.show((step + 1) / count, f"loss {sum(losses) / len(losses):.3f}, {speed}, {_duration(left)} left")
            if is_interrupted.is_set():
                save_checkpoint(step + 1)
                print(f"\nStopped after step {step + 1} of {count}. The same command goes on from there.")
                raise KeyboardInterrupt
            if now >= due:
                save_checkpoint(step + 1)
                due = time.monotonic() + max(_CHECKPOINT_SECONDS, (time.monotonic() - now) / _CHECKPOINT_SHARE)
    job.save(folder)
    print(f"After:  {job.evaluate()}")
    checkpoint.unlink(missing_ok=True)


@contextmanager
def _deferred_interrupt() -> Iterator[threading.Event]:
    """A first Ctrl-C only sets the event, so that the step can end and be saved. A second one interrupts at once."""
    event = threading.Event()

    def note(*_: object) -> None:
        event.set()
        signal.signal(signal.SIGINT, signal.default_int_handler)

    if threading.current_thread() is not threading.main_thread():
        yield event
        return
    usual = signal.signal(signal.SIGINT, note)
    try:
        yield event
    finally:
        signal.signal(signal.SIGINT, usual)
    if event.is_set():
        raise KeyboardInterrupt


def _duration(seconds: float) -> str:
    minutes, rest = divmod(round(seconds), 60)
    return (
        f"{minutes // 60} h {minutes % 60} min"
        if minutes >= 60
        else f"{minutes} min {rest} s"
        if minutes
        else f"{rest} s"
    )


def epochs_for(batches: int, least: int, fewest_steps: int) -> int:
    """A few steps teach nothing, so a small file gets more epochs, but too few to be learned by heart."""
    return max(least, min(-(-fewest_steps // batches), 10))
