"""A model with its optimizer, to be made twice: one twin runs eagerly, and is the reference for the compiled one."""

import numpy as np

import pelton as pt
from pelton import nn
from pelton._utils import pytree
from pelton.nn import functional as F


def assert_same(actual, expected, tolerance=1e-5):
    """Of pytrees of tensors and numbers."""
    (found, nesting), (wanted, wanted_nesting) = pytree.flatten(actual), pytree.flatten(expected)
    assert nesting == wanted_nesting
    for a, b in zip(found, wanted, strict=True):
        if isinstance(b, pt.Tensor):
            assert (a.dtype, a.shape) == (b.dtype, b.shape)
        np.testing.assert_allclose(np.asarray(a), np.asarray(b), rtol=tolerance, atol=tolerance)


def batch(seed=0, rows=8):
    rng = np.random.default_rng(seed)
    return pt.asarray(rng.standard_normal((rows, 6), np.float32)), pt.asarray(rng.integers(0, 3, rows))


class Learner:
    def __init__(self, optimizer=pt.optim.AdamW, dropout=0.0, **settings):
        pt.manual_seed(1)
        first = nn.Linear(6, 16, bias=False)
        self.model = nn.Sequential(first, nn.BatchNorm1d(16), nn.GELU(), nn.Dropout(dropout), nn.Linear(16, 3))
        self.optimizer = optimizer(self.model.parameters(), **{"lr": 0.01} | settings)

    def loss(self, x, y):
        return F.cross_entropy(self.model(x), y)

    def step(self, x, y):
        self.optimizer.zero_grad()
        loss = self.loss(x, y)
        loss.backward()
        nn.utils.clip_grad_norm_(self.model.parameters(), 0.5)
        self.optimizer.step()
        return loss

    def state(self):
        """A copy of all that a step changes."""
        grads = [parameter.grad for parameter in self.model.parameters()]
        live = [dict(self.model.state_dict()), self.optimizer.state_dict()["state"], grads]
        return pytree.map_leaves(lambda tensor: tensor.detach().clone(), live)
