"""The methods that Pelton takes from PyTorch, and the gradients at kinks, against PyTorch itself."""

import numpy as np
import pytest
import torch

import pelton as pt
from conformance.kinks import KINKS
from tensor_methods import TORCH_CALLS, operands


@pytest.mark.parametrize(("function", "point", "expected"), KINKS.values(), ids=KINKS)
def test_the_table_of_kinks_is_what_pytorch_gives(function, point, expected):
    x = torch.tensor(point, dtype=torch.float32, requires_grad=True)
    function(torch, x).sum().backward()
    np.testing.assert_array_equal(x.grad.numpy(), expected)


@pytest.mark.parametrize("call", TORCH_CALLS)
def test_a_method_gives_what_pytorch_gives(call):
    ours, theirs = eval(call, operands(pt.asarray)), eval(call, operands(torch.asarray))
    pairs = zip(ours, theirs, strict=True) if isinstance(theirs, tuple) else [(ours, theirs)]
    for mine, other in pairs:
        np.testing.assert_allclose(np.asarray(mine), np.asarray(other), rtol=1e-6, strict=True)
