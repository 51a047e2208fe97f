"""An error tells PyTorch's classes from Pelton's of the same name."""

import pytest
import torch

import pelton as pt
from pelton import nn

THEIRS = torch.ones(2)


@pytest.mark.parametrize(
    "call",
    [
        lambda x: pt.sin(THEIRS),
        lambda x: x + THEIRS,
        lambda x: THEIRS @ x,
        lambda x: x == THEIRS,
        lambda x: x[THEIRS.long()],
        lambda x: nn.Linear(2, 2)(THEIRS),
        lambda x: nn.functional.mse_loss(x, THEIRS),
        lambda x: nn.Module().register_buffer("theirs", THEIRS),
        lambda x: nn.Linear(2, 2).load_state_dict(torch.nn.Linear(2, 2).state_dict()),
        lambda x: pt.optim.SGD([THEIRS]),
    ],
)
def test_a_tensor_is_named_with_the_remedy(call):
    with pytest.raises(pt.Error, match=r"not torch\.Tensor \(convert it with pelton\.asarray\)"):
        call(pt.ones(2))


def test_a_module_is_named():
    with pytest.raises(TypeError, match=r"needs a Module, not torch\.Module"):
        pt.parallel.DataParallel(torch.nn.Module(), ["cpu"])


def test_an_integer_is_an_index():
    assert pt.arange(3)[torch.tensor(2)].item() == 2
