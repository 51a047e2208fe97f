"""What NumPy has no function for, written from the definitions."""

import math

import numpy as np

erf = np.vectorize(math.erf, otypes=[float])


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def gelu(x):
    return x * (1 + erf(x / math.sqrt(2))) / 2


def gelu_tanh(x):
    return x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))) / 2


def logsumexp(x, axis, keepdims=False):
    return np.log(np.exp(x).sum(axis, keepdims=keepdims))


def log_softmax(x, axis):
    return x - logsumexp(x, axis, keepdims=True)


def softmax(x, axis):
    return np.exp(log_softmax(x, axis))


def descending_order(x):
    """Stable: equal values keep their order."""
    return x.shape[-1] - 1 - np.argsort(x[..., ::-1], stable=True)[..., ::-1]


def topk(x, k, largest=True):
    indices = (descending_order(x) if largest else np.argsort(x, stable=True))[..., :k]
    return np.take_along_axis(x, indices, -1), indices


def unique(x, *fields):
    values, indices, inverse, counts = np.unique(x, True, True, True, equal_nan=False)
    found = {"indices": indices, "inverse": inverse.reshape(x.shape), "counts": counts}
    return values, *(found[field] for field in fields)


def scatter(x, indices, values, add=False):
    """Along the last axis of a matrix, in order."""
    result, where = x.copy(), (np.arange(len(x))[:, None], indices)
    if add:
        np.add.at(result, where, values)
    else:
        result[where] = values
    return result


def standardized(x, axes, eps=1e-5):
    return (x - x.mean(axes, keepdims=True)) / np.sqrt(x.var(axes, keepdims=True) + eps)


def rms_norm(x, weight):
    return x / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-5) * weight


def batch_norm(x, weight, bias):
    """For (batch, channels, length)."""
    return standardized(x, (0, 2)) * weight[:, None] + bias[:, None]


def cross_entropy(logits, labels, ignored=-100):
    picked = np.take_along_axis(log_softmax(logits, 1), labels[:, None], 1)[:, 0]
    return np.where(labels == ignored, 0, -picked)


def attention(query, key, value, mask=None, causal=False, scale=None):
    scores = query @ key.mT * (scale or query.shape[-1] ** -0.5)
    if causal:
        mask = np.tri(*scores.shape[-2:], dtype=bool)
    weights = np.exp(scores) if mask is None else np.exp(scores) * (mask if mask.dtype == bool else np.exp(mask))
    totals = weights.sum(-1, keepdims=True)
    return weights / np.where(totals == 0, 1, totals) @ value


def _taps(kernel, counts, stride, dilation):
    """Each place in a window, with the index of what it touches in all windows."""
    for tap in np.ndindex(*kernel):
        starts = [place * dilation for place in tap]
        yield tap, (..., *(slice(at, at + count * stride, stride) for at, count in zip(starts, counts, strict=True)))


def _windows(x, kernel, stride, padding, dilation=1, fill=0.0, ceil_mode=False):
    """(batch, channels, windows..., taps)"""
    counts = []
    for size, width in zip(x.shape[2:], kernel, strict=True):
        room = size + 2 * padding - dilation * (width - 1) - 1
        count = (-(-room // stride) if ceil_mode else room // stride) + 1
        counts.append(count - (ceil_mode and (count - 1) * stride >= size + padding))
    padded = np.pad(x, [(0, 0)] * 2 + [(padding, padding + stride)] * len(kernel), constant_values=fill)
    return np.stack([padded[where] for _, where in _taps(kernel, counts, stride, dilation)], -1)


def conv(x, weight, bias=None, stride=1, padding=0, dilation=1, groups=1):
    windows = np.split(_windows(x, weight.shape[2:], stride, padding, dilation), groups, 1)
    filters = np.split(weight.reshape(*weight.shape[:2], -1), groups)
    y = np.concatenate([np.tensordot(*pair, ((1, -1), (1, 2))) for pair in zip(windows, filters, strict=True)], -1)
    return np.moveaxis(y if bias is None else y + bias, -1, 1)


def conv_transpose(x, weight, bias=None, stride=1, padding=0, output_padding=0, groups=1, dilation=1):
    """Each input element adds a scaled copy of the filter to the output."""
    space, kernel = x.shape[2:], weight.shape[2:]
    reach = [(n - 1) * stride + dilation * (k - 1) + 1 + output_padding for n, k in zip(space, kernel, strict=True)]
    y = np.zeros((len(x), weight.shape[1] * groups, *reach))
    grouped = np.split(y, groups, 1), np.split(x, groups, 1), np.split(weight, groups)
    for part, inputs, filters in zip(*grouped, strict=True):
        for tap, where in _taps(kernel, space, stride, dilation):
            part[where] += np.moveaxis(np.tensordot(inputs, filters[..., *tap], (1, 0)), -1, 1)
    y = y[..., *(slice(padding, size - padding) for size in reach)]
    return y if bias is None else y + bias.reshape(-1, *[1] * len(space))


def max_pool(x, kernel, stride, padding=0, dilation=1, ceil_mode=False):
    """The maxima, and their positions within a channel."""
    places = np.broadcast_to(np.arange(x[0, 0].size).reshape(x.shape[2:]), x.shape)
    windows = _windows(x, kernel, stride, padding, dilation, -np.inf, ceil_mode)
    positions = _windows(places, kernel, stride, padding, dilation, -1, ceil_mode)
    return windows.max(-1), np.take_along_axis(positions, windows.argmax(-1, keepdims=True), -1)[..., 0]


def avg_pool(x, kernel, stride, padding=0, ceil_mode=False, count_include_pad=True):
    sums = _windows(x, kernel, stride, padding, ceil_mode=ceil_mode).sum(-1)
    if not count_include_pad:
        return sums / _windows(np.ones_like(x), kernel, stride, padding, ceil_mode=ceil_mode).sum(-1)
    return sums / math.prod(kernel)


def nesterov(x, *gradients, lr=0.1, momentum=0.5, weight_decay=0.25):
    velocity = 0
    for gradient in gradients:
        gradient = gradient + weight_decay * x
        velocity = momentum * velocity + gradient
        x = x - lr * (gradient + momentum * velocity)
    return x


def adamw(x, *gradients, lr=0.1, betas=(0.5, 0.75), weight_decay=0.25):
    mean = square = 0
    for step, gradient in enumerate(gradients, 1):
        mean, square = betas[0] * mean + (1 - betas[0]) * gradient, betas[1] * square + (1 - betas[1]) * gradient**2
        direction = mean / (1 - betas[0] ** step) / (np.sqrt(square / (1 - betas[1] ** step)) + 1e-8)
        x = x - lr * (direction + weight_decay * x)
    return x
