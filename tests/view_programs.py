"""Seeded programs that take views and write through them. A program is text, which any array library can run."""

import random

import numpy as np


def _key(rng, shape):
    def item(size):
        start, stop = sorted(rng.sample(range(size + 1), 2))
        return rng.choice([str(rng.randrange(-size, size)), f"{start}:{stop}", f"{start}::2", ":", "None, :"])

    return ", ".join([*map(item, shape[: rng.randint(0, len(shape))]), "..."])


def _factors(rng, count):
    first = rng.choice([size for size in range(1, count + 1) if count % size == 0])
    return rng.choice([(count,), (first, count // first), (first, 1, -1)])


def _view(rng, x):
    axes = [rng.randrange(x.ndim) for _ in "ab"] if x.ndim else None
    steps = [f"[{_key(rng, x.shape)}]"] * 3 + [f".reshape({_factors(rng, x.size)})"] * 2 + [".detach()"]
    return rng.choice(steps + [f".swapaxes({axes[0]}, {axes[1]})"] * 2 if axes else steps)


def _write(rng, name, x):
    number, key = rng.randint(1, 9), _key(rng, x.shape)
    writes = [f"{name} += {number} * w", f"{name}[{key}] = {number} * w", f"{name}[{key}] -= w"]
    rows = [f"{name}[[0, -1]] = w * {number}", f"for row in {name}: row += w"] if x.ndim > 1 and len(x) > 1 else []
    return rng.choice([*writes, f"{name} *= -1", *rows])


def program(seed, length=14):
    """Lines that begin with `v0`, of shape (4, 6, 4), and the 0-d `w`; and the names of the tensors that they leave."""
    rng, lines, values = random.Random(seed), [], {"v0": np.zeros((4, 6, 4))}
    for step in range(1, length):
        name = rng.choice([*values])
        if step < 3 or rng.random() < 0.5:
            lines.append(f"v{step} = {name}{_view(rng, values[name])}")
            exec(for_numpy(lines[-1]), {}, values)
        elif len(values) > 2 and rng.random() < 0.15:
            lines.append(f"del {name}")
            del values[name]
        else:
            lines.append(_write(rng, name, values[name]))
    return lines, [*values]


def for_numpy(text):
    return text.replace(".detach()", "[...]")


def run(lines, **values):
    exec("\n".join(lines), {}, values)
    return values
