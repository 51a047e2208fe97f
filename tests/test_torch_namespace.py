"""What `pelton.torch` has beside its functions, which tests/interop/test_op_db.py compares with PyTorch's."""

import importlib
import subprocess
import sys

import numpy as np
import pytest

import pelton as pt
import pelton.torch as torch


def test_everything_loads_without_pytorch():
    code = "import sys, pelton.torch as t; [getattr(t, name) for name in dir(t)]; assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize("name", ["nn", "nn.functional", "nn.utils.rnn", "optim.lr_scheduler", "utils.data", "special"])
def test_a_submodule_is_peltons_own(name):
    assert importlib.import_module(f"pelton.torch.{name}") is importlib.import_module(f"pelton.{name}")


@pytest.mark.parametrize(
    "code",
    [
        "torch.svd_lowrank", "torch.nn.CrossMapLRN2d", "torch.linalg.eig", "torch.func.linearize",
        "torch.cuda.CUDAGraph", "torch.backends.cudnn.rnn", "torch.device('meta')", "torch.ones(1).view(torch.int32)",
        "import pelton.torch.utils.tensorboard", "import pelton.torch.hub", "from pelton.torch import hub",
        "from pelton.torch.nn import CrossMapLRN2d", "from pelton.torch.cuda import Stream",
    ],
)  # fmt: skip
def test_what_is_missing_is_named_as_a_feature_of_pytorch(code):
    with pytest.raises((pt.Error, ImportError), match="a PyTorch feature that Pelton lacks"):
        exec(code)


def test_the_old_constructors():
    assert (torch.Tensor(2, 3).shape, torch.Tensor(torch.Size([2])).shape, torch.Tensor().shape) == ((2, 3), (2,), (0,))
    assert (torch.Tensor([1]).dtype, torch.LongTensor([1.5]).tolist()) == (pt.float32, [1])
    x = pt.ones(2)
    assert isinstance(x, torch.Tensor) and isinstance(x, torch.FloatTensor) and not isinstance(x, torch.LongTensor)
    assert x.type(torch.LongTensor).type() == "torch.LongTensor" and isinstance(x.shape, torch.Size)
    with pytest.raises(TypeError, match=r"empty\(shape\) or tensor\(data\)"):
        torch.Tensor(x.shape)


def test_which_constructors_share_memory():
    array = np.zeros(1)
    made = [torch.from_numpy(array), torch.as_tensor(array), torch.tensor(array), torch.as_tensor(array, torch.float32)]
    array[0] = 1
    assert [x.item() for x in made] == [1, 1, 0, 0]


def test_out():
    x, out, indices = torch.tensor([[1.0, 3.0]]), torch.empty(0), torch.zeros(1, dtype=torch.long)
    assert torch.add(x, 1, out=out) is out and out.tolist() == [[2, 4]]
    assert torch.max(x, 1, out=(out, indices)).indices is indices and (out.tolist(), indices.tolist()) == ([3], [1])
    with pytest.raises(TypeError, match="cannot be stored"):
        torch.sum(x, 1, out=indices)
    with pytest.raises(RuntimeError, match="cannot be differentiated"):
        torch.exp(x.requires_grad_(), out=out)


def test_a_0d_tensor_yields_to_one_with_axes():
    assert torch.mul(torch.ones(2).half(), torch.tensor(2.0)).dtype is torch.half
    assert torch.mul(torch.ones(2).long(), torch.tensor(2.0)).dtype is torch.float


@pytest.mark.parametrize("wrap", [lambda function: function, pt.jit])
def test_a_generator_has_a_stream_of_its_own(wrap):
    generator = torch.Generator().manual_seed(5)
    draw, before = wrap(lambda: torch.randn(3, generator=generator)), torch.get_rng_state().tolist()
    first, state, second = draw().tolist(), generator.get_state(), draw().tolist()
    generator.set_state(state)
    assert first != second == draw().tolist() and torch.get_rng_state().tolist() == before
    assert torch.manual_seed(5).initial_seed() == 5 and torch.randn(3).tolist() == first


def test_the_default_dtype():
    whole, compiled = torch.arange(1, 3), pt.jit(lambda: torch.zeros(1))
    assert compiled().dtype is torch.float32
    torch.set_default_dtype(torch.float64)
    try:
        made = [torch.tensor(0.1), torch.rand(1), torch.Tensor([1]), torch.nn.Linear(1, 1).weight, compiled()]
        assert {x.dtype for x in [*made, whole * 0.1, whole.sqrt(), torch.where(whole > 1, 0.5, 1)]} == {torch.float64}
        assert (whole / 3).tolist() == [1 / 3, 2 / 3] and (whole.float() * 0.1).dtype is torch.float32
    finally:
        torch.set_default_dtype(torch.float32)


def test_a_compiled_module_trains_the_original():
    model = torch.nn.Sequential(torch.nn.Linear(2, 1), torch.nn.Dropout(1))
    compiled, x = torch.compile(model, mode="max-autotune"), torch.ones(3, 2)
    assert compiled(x).tolist() == [[0]] * 3
    compiled.eval()(x).sum().backward()
    assert model[0].weight.grad.tolist() == [[3, 3]] and next(iter(compiled.state_dict())) == "_orig_mod.0.weight"


def test_what_reads_a_value_is_left_to_run_eagerly_and_changes_its_state_once():
    count = torch.zeros(())

    def step(x):
        count.add_(1)
        return x * 2 if x.sum() > 0 else x

    compiled = torch.compile(step)
    with pytest.warns(torch.FallbackWarning, match="runs eagerly"):
        assert compiled(torch.ones(1)).tolist() == [2]
    assert (compiled(-torch.ones(1)).tolist(), count.item()) == ([-1], 2)
    with pytest.raises(pt.Error):
        torch.compile(step, fullgraph=True)(torch.ones(1))


def test_functional_call_with_tied_weights():
    model = torch.nn.Sequential(*[torch.nn.Linear(1, 1, bias=False)] * 2)
    own = model[0].weight
    loss = torch.func.grad_and_value(lambda weights: torch.func.functional_call(model, weights, torch.ones(1)).sum())
    grads, value = loss({"0.weight": torch.full((1, 1), 3.0)})
    assert (grads["0.weight"].item(), value.item()) == (6, 9) and model[0].weight is own


def test_assert_close():
    torch.testing.assert_close({"a": [torch.ones(2), 1.0]}, {"a": [torch.ones(2) + 1e-6, 1.0]})
    for other, why in (torch.tensor([1, 1.1]), r"1 of 2 .* at \(1,\)"), (torch.ones(2).double(), "dtype"):
        with pytest.raises(AssertionError, match=why):
            torch.testing.assert_close(torch.ones(2), other)


def test_autocast_is_off_for_a_gpu_that_is_not_there(monkeypatch):
    monkeypatch.setattr(torch.amp, "gpus", list)
    x = torch.ones(2, 2)
    with torch.autocast("cpu"):
        assert (x @ x).dtype is torch.bfloat16
    with pytest.warns(UserWarning, match="autocast is off"), torch.cuda.amp.autocast():
        assert (x @ x).dtype is torch.float32


@pytest.mark.parametrize(
    ("method", "args", "mean", "variance"),
    [
        ("exponential_", [2], 0.5, 0.25),
        ("geometric_", [0.25], 4, 12),
        ("random_", [10], 4.5, 8.25),
        ("log_normal_", [0, 0.5], 1.133, 0.365),
    ],
)
def test_the_moments_of_what_fills_a_tensor(method, args, mean, variance):
    x = getattr(torch.empty(200_000), method)(*args, generator=torch.Generator())
    assert (x.mean().item(), x.var().item()) == pytest.approx((mean, variance), rel=0.03)


def test_a_0d_index_gives_a_view_and_jit_refuses_to_lose_a_change_of_it():
    def count(counts, row, column):
        counts[row][column] += 1

    counts, pairs = torch.zeros(2, 2), torch.tensor([[0, 1], [1, 1], [0, 1]])
    for pair in pairs:
        count(counts, *pair)
    assert counts.tolist() == [[0, 2], [0, 1]]
    with pytest.raises(pt.Error, match="would not reach x"):
        pt.jit(count)(counts, *pairs[0])

    @pt.jit
    def assigned_back(row):
        counts[row] += 1

    assigned_back(pairs[0, 0])
    assert counts.tolist() == [[1, 3], [0, 1]]


@pytest.mark.parametrize("make", [torch.tensor, torch.as_tensor, torch.FloatTensor])
def test_tensors_in_a_list_are_only_numbers(make):
    x = torch.tensor([1.0, 2.0], requires_grad=True)
    made = make([x[:1], 1e5, x[1].half()])
    assert (made.tolist(), made.dtype, made.requires_grad) == ([1, 1e5, 2], torch.float32, False)


@pytest.mark.parametrize(
    "claim",
    [
        "type(x) == torch.Tensor and type(x) in {torch.Tensor} and isinstance(x, torch.autograd.Variable)",
        "torch.__version__ >= '2.4.0' and (2, 0) < torch.__version__ < '10' and torch.__version__.startswith('2.')",
        "torch.zeros(1, dtype=float).dtype is torch.float64 and x.layout is torch.strided",
        "x.sum(dim=[]).shape == x.std(dim=()).shape == () and x.sum(axis=()).shape == x.any(dim=()).shape == (2,)",
        "torch.where(condition=x > 0, input=x, other=0).tolist() == x.repeat(repeats=(1,)).tolist()",
        "(norm := torch.nn.BatchNorm1d(2, affine=False)).load_state_dict({'running_mean': x, 'running_var': x})",
    ],
)
def test_what_holds_in_pytorch(claim):
    assert eval(claim, {"torch": torch, "x": torch.ones(2)})


def test_a_compiled_function_can_return_a_distribution_and_call_a_disabled_one():
    seen = []
    for function in lambda x: torch.distributions.Normal(x * 2, 1.0), torch.compiler.disable(seen.append):
        compiled = torch.compile(function)
        with pytest.warns(torch.FallbackWarning):
            seen += [compiled(torch.ones(())), compiled(torch.zeros(()))]
    assert [each.mean.item() for each in seen[:2]] == [2, 0] and [each.item() for each in seen[2:4]] == [1, 0]


def test_a_function_that_casts_its_inputs_runs_outside_autocast():
    class Square(torch.autograd.Function):
        @staticmethod
        @torch.amp.custom_fwd(device_type="cpu", cast_inputs=torch.float32)
        def forward(ctx, x):
            return x @ x

        @staticmethod
        @torch.amp.custom_bwd(device_type="cpu")
        def backward(ctx, grad):
            return grad @ grad

    x = torch.ones(2, 2, dtype=torch.bfloat16, requires_grad=True)
    with torch.autocast("cpu"):
        (y := Square.apply(x)).sum().backward()
    assert (y.dtype, x.grad.tolist()) == (torch.float32, [[2, 2]] * 2)
