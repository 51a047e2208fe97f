"""Calls in PyTorch's style, each with the same computation in NumPy's."""

import numpy as np


def operands(convert):
    rng = np.random.default_rng(0)
    x, y = rng.uniform(0.5, 2, (2, 2, 3, 4)).astype(np.float32)
    arrays = {"x": x, "y": y, "m": x[0].copy(), "mask": x > y, "i": np.array([[2, 0], [1, 3]]), "v": np.array([2, 0])}
    return {name: convert(array) for name, array in arrays.items()} | {"np": np}


TORCH_CALLS = {
    "x.size(), x.size(-1), x.numel(), x.dim(), x.is_floating_point()": "(2, 3, 4), 4, 24, 3, True",
    "x.view(4, -1), x.view((24,)), x.view(-1).view_as(y)": "x.reshape(4, 6), x.ravel(), x",
    "x.permute(2, 0, 1), x.movedim(0, 2)": "x.transpose(2, 0, 1), x.transpose(1, 2, 0)",
    "m.t(), m.transpose(1, 0)": "m.T, m.T",
    "x.unsqueeze(1), x.unsqueeze(-1)": "x[:, None], x[..., None]",
    "x[:1, :1].squeeze(), x[:1].squeeze(0), x.squeeze(dim=0)": "x[0, 0], x[0], x",
    "x.flatten(), x.flatten(1), x.flatten(0, 1)": "x.ravel(), x.reshape(2, 12), x.reshape(6, 4)",
    "x.unflatten(-1, (2, -1))": "x.reshape(2, 3, 2, 2)",
    "m[:1].expand(2, 3, -1), m.expand_as(x)": "np.broadcast_to(m[0], x.shape), np.stack([m, m])",
    "x.contiguous(), x.clone(), x.cpu()": "x, x, x",
    "x.narrow(2, 1, 2), x.narrow(1, -2, 2)": "x[..., 1:3], x[:, 1:]",
    "x.split(3, dim=2)": "x[..., :3], x[..., 3:]",
    "x.split([1, 0, 2], 1)": "x[:, :1], x[:, :0], x[:, 1:]",
    "x.chunk(3, -1)": "x[..., :2], x[..., 2:]",
    "x.unbind(1)": "x[:, 0], x[:, 1], x[:, 2]",
    "x.flip(0, 2), x.flip(dims=[1]), x.roll(1, 2)": "x[::-1, :, ::-1], x[:, ::-1], np.roll(x, 1, 2)",
    "m.repeat(2, 1, 3), m.tile((2,))": "np.tile(m, (2, 1, 3)), np.tile(m, 2)",
    "x.repeat_interleave(2, dim=1), x.repeat_interleave(v, 0)": "x.repeat(2, 1), x.repeat(v, 0)",
    "m.tril(-1), m.triu(diagonal=1)": "np.tril(m, -1), np.triu(m, 1)",
    "x.masked_fill(mask, -np.inf), i.masked_fill(i > 1, 7.0)": "np.where(mask, -np.inf, x), np.where(i > 1, 7, i)",
    "m.index_select(1, v), m.gather(1, i)": "m[:, v], m[[[0], [1]], i]",
    "m.new_zeros(3, 4).scatter(1, i, m)": "np.float32([[m[0, 1], 0, m[0, 0], 0], [0, m[1, 0], 0, m[1, 1]], [0] * 4])",
    "i.new_ones(2, 4).scatter_(1, i, value=5)": "[[5, 1, 5, 1], [1, 5, 1, 5]]",
    "i.new_full((2, 2), 3).scatter_add_(1, i * 0, i)": "[[5, 3], [7, 3]]",
    "x.sum(dim=1, keepdim=True), x.mean(dim=(0, 2))": "x.sum(1, keepdims=True), x.mean((0, 2))",
    "x.prod(dim=0), x.amax(dim=1), x.amin(dim=(0, 1))": "x.prod(0), x.max(1), x.min((0, 1))",
    "mask.any(dim=0), mask.all(dim=0), x.argmax(dim=1)": "mask.any(0), mask.all(0), x.argmax(1)",
    "x.max(dim=1)": "x.max(1), x.argmax(1)",
    "x.min(dim=-1, keepdim=True)": "x.min(-1, keepdims=True), x.argmin(-1, keepdims=True)",
    "x.var(dim=1), x.std(dim=2, unbiased=False)": "x.var(1, ddof=1), x.std(2)",
    "x.var(2, correction=0), x.std(unbiased=True)": "x.var(2), x.std(ddof=1)",
    "x.cumsum(dim=1), x.cumprod(dim=2)": "x.cumsum(1), x.cumprod(2)",
    "x.sort(dim=1)": "np.sort(x, 1), x.argsort(1)",
    "x.sort(descending=True)": "-np.sort(-x), (-x).argsort()",
    "x.topk(2, dim=1)": "-np.sort(-x, 1)[:, :2], (-x).argsort(1)[:, :2]",
    "x.argsort(dim=0), mask.nonzero(as_tuple=False)": "x.argsort(0), np.argwhere(mask)",
    "x.softmax(dim=0), x.log_softmax(0).exp()": "(np.exp(x) / np.exp(x).sum(0),) * 2",
    "x.logsumexp(dim=1, keepdim=True)": "np.log(np.exp(x).sum(1, keepdims=True))",
    "x.norm(), x.norm(1, dim=0, keepdim=True)": "np.linalg.norm(x), x.sum(0, keepdims=True)",
    "x.clamp(1, 1.5), x.clamp(max=y), (x - y).relu()": "x.clip(1, 1.5), np.minimum(x, y), np.maximum(x - y, 0)",
    "x.add(y, alpha=2), x.sub(1, alpha=4), x.mul(y), x.div(y)": "x + 2 * y, x - 4, x * y, x / y",
    "x.eq(y), x.ne(y), x.lt(y), x.le(y), x.gt(y), x.ge(y)": "x == y, x != y, x < y, x <= y, x > y, x >= y",
    "x.lerp(y, 0), x.lerp(y, 1), x.lerp(y, 0.25)": "x, y, 0.75 * x + 0.25 * y",
    "x.long(), x.int(), x.bool(), x.half()": "x.astype('i8'), x.astype('i4'), x != 0, x.astype('f2')",
    "i.float(), i.double(), i.to(x), i.type_as(x)": "np.float32(i), np.float64(i), np.float32(i), np.float32(i)",
    "x.to('cpu', i.dtype), x.to(dtype=i.dtype, device='cpu')": "(x.astype('i8'),) * 2",
    "x.add_(y, alpha=3).sub_(y, alpha=0.5), x": "(x + 3 * y - 0.5 * y,) * 2",
    "x.mul_(2).div_(y).pow_(2).sqrt_().neg_().abs_(), x": "(x * 2 / y,) * 2",
    "x.addcmul_(y, y, value=2).addcdiv_(m, y, value=3), x": "(x + 2 * y * y + 3 * m / y,) * 2",
    "x.lerp_(y, 0.75).clamp_(min=1).exp_(), x": "(np.exp(np.maximum(0.25 * x + 0.75 * y, 1)),) * 2",
    "x.fill_(3).masked_fill_(mask, -1).relu_(), x": "(np.float32(~mask * 3),) * 2",
    "x.zero_(), x, mask.zero_()": "0 * x, 0 * x, mask & False",
}
