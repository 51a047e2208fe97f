"""Modules, parameters and containers."""

import copy
import gc
import inspect
import pickle
import weakref
from collections import OrderedDict

import numpy as np
import pytest

import pelton as pt
from pelton import nn


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.first = nn.Linear(2, 2)
        self.scale = nn.Parameter(pt.ones(2))
        self.register_buffer("count", pt.asarray(3))
        self.register_buffer("cache", pt.zeros(2), persistent=False)
        self.rest = nn.Sequential(nn.Linear(2, 2, bias=False), self.first)
        self.rest[0].weight = self.first.weight

    def forward(self, x):
        return self.rest(x) * self.scale


def names(pairs):
    return [name for name, _ in pairs]


def values(module):
    return {key: value.tolist() for key, value in module.state_dict().items()}


def test_shared_members_come_once():
    model = Model()
    assert names(model.named_parameters()) == ["scale", "first.weight", "first.bias"]
    assert names(model.named_parameters("m", recurse=False)) == ["m.scale"]
    assert len(list(model.named_parameters(remove_duplicate=False))) == 6
    assert names(model.named_buffers()) == ["count", "cache"]
    assert names(model.named_children()) == ["first", "rest"]
    assert names(model.named_modules()) == ["", "first", "rest", "rest.0"]
    assert list(model.state_dict()) == [
        "scale",
        "count",
        "first.weight",
        "first.bias",
        "rest.0.weight",
        "rest.1.weight",
        "rest.1.bias",
    ]


def test_members_by_path():
    model = Model()
    assert model.get_submodule("rest.1") is model.first
    assert model.get_submodule("") is model
    assert model.get_parameter("rest.0.weight") is model.first.weight
    assert model.get_buffer("cache") is model.cache
    with pytest.raises(AttributeError, match="Linear has no parameter 'bias'"):
        model.get_parameter("rest.0.bias")


def test_members_can_be_replaced_and_deleted():
    model = Model()
    model.cache, model.scale = pt.ones(2), None
    del model.count, model.rest
    model.count = pt.ones(1)
    assert names(model.named_buffers()) == ["cache"]
    assert list(model.state_dict()) == ["first.weight", "first.bias"]


def test_modes_reach_the_whole_tree():
    model, visited = Model(), []
    assert not any(module.training for module in model.eval().modules())
    assert all(module.training for module in model.train().modules())
    assert not model.requires_grad_(False)(pt.ones(2)).requires_grad
    model.rest.apply(visited.append)
    assert visited == [*model.rest, model.rest]


def test_zero_grad():
    model = Model()
    model(pt.ones(2)).sum().backward()
    model.zero_grad(set_to_none=False)
    assert model.scale.grad.tolist() == [0, 0]
    model.zero_grad()
    assert model.scale.grad is None


@pytest.mark.parametrize(("method", "dtype"), [("double", pt.float64), ("half", pt.float16), ("bfloat16", pt.bfloat16)])
def test_conversion_keeps_parameters_and_converts_gradients(method, dtype):
    model = Model()
    weight = model.first.weight
    model(pt.ones(2)).sum().backward()
    getattr(model, method)()
    assert model.first.weight is weight is model.rest[0].weight
    assert (weight.dtype, weight.grad.dtype, model.cache.dtype, model.count.dtype) == (dtype, dtype, dtype, pt.int64)
    model(pt.ones(2, dtype=dtype)).sum().backward()
    assert weight.grad.dtype == dtype
    assert model.to(pt.ones(1)).to("cpu").scale.dtype == pt.float32


def test_state_dict_entries_write_through():
    model = Model()
    entry = model.state_dict()["scale"]
    frozen = copy.deepcopy(model.state_dict())
    entry.mul_(2)
    model.scale.data.add_(1)
    assert model.scale.tolist() == entry.tolist() == [3, 3]
    assert frozen["scale"].tolist() == [1, 1]
    assert not entry.requires_grad


def test_loading_copies_and_converts():
    source, model = Model().double(), Model()
    assert repr(model.load_state_dict(source.state_dict())) == "<All keys matched successfully>"
    assert values(model) == values(source)
    source.scale.data.zero_()
    assert (model.scale.tolist(), model.scale.dtype, model.scale.is_leaf) == ([1, 1], pt.float32, True)


def test_loading_can_swap_the_modules_own_entries():
    norm = nn.LayerNorm(1)
    state = norm.state_dict()
    norm.load_state_dict({"weight": state["bias"], "bias": state["weight"]})
    assert values(norm) == {"weight": [0], "bias": [1]}


def test_a_slice_can_be_a_buffer():
    table, module = pt.zeros((2, 2)), nn.Module()
    module.register_buffer("row", table[0])
    module.load_state_dict({"row": pt.ones(2)})
    module.row.add_(1)
    assert module.double().row.tolist() == [2, 2]
    assert table.tolist() == [[2, 2], [0, 0]]


def test_loading_without_strict_reports_the_keys():
    layer = nn.Linear(1, 1)
    assert layer.load_state_dict({"bias": np.array([2.0]), "other": 1}, strict=False) == (["weight"], ["other"])
    assert layer.bias.tolist() == [2]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"rest.1.bias": pt.ones(3)}, r"'rest.1.bias' has shape \(3,\) in the state and \(2,\) in the module"),
        ({"rest.1.bias": "text"}, "must be a Tensor or a NumPy array, not str"),
        ({"other": pt.ones(3)}, r"unexpected keys \(allowed with strict=False\): 'other'"),
    ],
)
@pytest.mark.parametrize("assign", [False, True])
def test_a_failed_load_changes_nothing(change, message, assign):
    model = Model()
    before = values(model)
    with pytest.raises(ValueError, match=message) as caught:
        model.load_state_dict(Model().state_dict() | change, assign=assign)
    assert isinstance(caught.value, RuntimeError)
    assert values(model) == before


def test_assign_takes_the_dtype_and_keeps_ties():
    source, model = Model().double(), Model()
    model.scale.requires_grad = False
    model.load_state_dict(source.state_dict(), assign=True)
    assert values(model) == values(source)
    assert model.first.weight is model.rest[0].weight
    assert [(p.dtype, p.requires_grad) for p in model.parameters()] == [
        (pt.float64, needed) for needed in (False, True, True)
    ]


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda module: pickle.loads(pickle.dumps(module))])
def test_copies_are_independent_and_keep_ties(duplicate):
    model = Model()
    model.scale.requires_grad, model.scale.note = False, ["kept"]
    twin = duplicate(model)
    assert values(twin) == values(model)
    assert twin.first is twin.rest[1]
    assert twin.first.weight is twin.rest[0].weight
    assert (type(twin.scale), twin.scale.requires_grad, twin.scale.note) == (nn.Parameter, False, ["kept"])
    twin(pt.ones(2)).sum().backward()
    twin.scale.data.zero_()
    assert model.first.weight.grad is None
    assert model.scale.tolist() == [1, 1]


def test_a_shallow_copy_shares_members_but_not_the_list_of_them():
    model = Model()
    twin = copy.copy(model)
    twin.extra = nn.ReLU()
    assert twin.scale is model.scale
    assert names(model.named_children()) == ["first", "rest"]


def test_a_model_is_freed_without_the_cycle_collector():
    gc.disable()
    try:
        model = Model()
        handle = model.register_full_backward_hook(lambda *_: None)
        model(pt.ones(2, requires_grad=True)).sum().backward()
        watched = weakref.ref(model)
        del model
        assert watched() is None
        handle.remove()
    finally:
        gc.enable()


@pytest.mark.parametrize("make", [nn.ModuleList, lambda modules: nn.Sequential(*modules)])
def test_module_lists(make):
    a, b, c, d = (nn.Linear(1, 1, bias=False) for _ in range(4))
    modules = make([a, b]).append(c)
    assert (len(modules), modules[-1], list(modules[::2]), type(modules[1:])) == (3, c, [a, c], type(modules))
    assert list(modules[1:].append(d)) == [b, c, d]
    modules.insert(1, d)
    del modules[0]
    modules[1] = a
    assert modules.pop(0) is d
    modules += [b]
    assert list(modules + make([d])) == [a, c, b, d]
    assert list(modules.state_dict()) == ["0.weight", "1.weight", "2.weight"]
    with pytest.raises(IndexError, match=r"index 3 is out of range for a \w+ of length 3"):
        modules[3]
    with pytest.raises(TypeError, match="holds modules, not int"):
        modules.insert(0, 1)
    assert list(modules) == [a, c, b]


def test_sequential_with_names_and_repeats():
    halve = nn.LeakyReLU(0.5)
    chain = nn.Sequential(OrderedDict(first=halve, second=halve))
    assert chain(pt.asarray(-8.0)).item() == -2
    assert names(chain[1:].named_children()) == ["second"]


def test_module_dict():
    modules = nn.ModuleDict({"b": nn.ReLU(), "a": nn.Linear(1, 1)})
    modules.update([("c", nn.Tanh())])
    del modules["b"]
    assert (list(modules), "a" in modules, "training" in modules, modules.a) == (["a", "c"], True, False, modules["a"])
    assert list(nn.ModuleDict(modules).state_dict()) == ["a.weight", "a.bias"]
    with pytest.raises(KeyError):
        modules["b"]
    modules.clear()
    assert not modules


def test_parameter_containers():
    shared = nn.Parameter(pt.ones(1))
    model = nn.ModuleList(
        [nn.ParameterList([shared, pt.ones((2, 3))]), nn.ParameterDict({"z": shared, "a": pt.ones(1)})]
    )
    assert list(model.state_dict()) == ["0.0", "0.1", "1.a", "1.z"]
    assert model[1]["z"] is shared
    assert [p.requires_grad for p in model.parameters()] == [True] * 3
    assert "(1): Parameter containing: [float32 of size 2x3]" in repr(model)


@pytest.mark.parametrize("shape", [(3, 8), (8, 3), (4, 2, 2)])
def test_orthogonal(shape):
    matrix = nn.init.orthogonal_(pt.zeros(shape), gain=2).numpy().reshape(shape[0], -1)
    np.testing.assert_allclose(np.linalg.svd(matrix, compute_uv=False), 2, rtol=1e-6)


@pytest.mark.parametrize("side", [1, -1])
def test_a_truncated_normal_far_in_the_tail(side):
    pt.manual_seed(0)
    a, b = sorted([10 * side, 20 * side])
    drawn = nn.init.trunc_normal_(pt.zeros(10_000), a=a, b=b).numpy() * side
    assert drawn.min() >= 10
    assert drawn.mean() == pytest.approx(10 + 1 / 10 - 2 / 10**3, abs=5e-3)  # The inverse Mills ratio's expansion.


@pytest.mark.parametrize(
    ("layer", "shape", "shared"),
    [
        (nn.Dropout, (80, 50), ()),
        (nn.Dropout1d, (80, 50, 3), (2,)),
        (nn.Dropout2d, (80, 50, 2, 2), (2, 3)),
        (nn.Dropout3d, (4000, 2, 2, 2), (1, 2, 3)),
    ],
)
def test_dropout_keeps_the_mean(layer, shape, shared):
    pt.manual_seed(0)
    x = pt.ones(shape, requires_grad=True)
    y = layer(0.75)(x)
    y.sum().backward()
    assert set(np.unique(y.numpy())) == {0, 4}
    assert y.mean().item() == pytest.approx(1, abs=0.12)
    assert not np.ptp(y.numpy(), axis=shared).any()
    assert x.grad.tolist() == y.tolist()


def test_inplace_changes_the_input_and_keeps_gradients_right():
    x = pt.asarray([-1.0, 2.0], requires_grad=True)
    y = x * 1
    square = y * y
    assert nn.functional.relu(y, inplace=True) is y
    (y + square).sum().backward()
    assert (y.tolist(), x.grad.tolist()) == ([0, 2], [-2, 5])


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copied_parameter_keeps_attributes_that_lead_back_to_it(duplicate):
    parameter = nn.Parameter(pt.ones(2))
    parameter.family = [parameter]
    twin = duplicate(parameter)
    assert twin is not parameter
    assert twin.family[0] is twin


def test_a_deep_copy_of_a_parameter_leaves_shared_memory_behind():
    array = np.zeros(2, np.float32)
    twin = copy.deepcopy(nn.Parameter(pt.asarray(array, copy=False)))
    array += 1
    assert twin.tolist() == [0, 0]


@pytest.mark.parametrize("assign", [False, True])
def test_a_state_with_a_failed_value_loads_nothing(assign):
    layer = nn.Linear(1, 1)
    before = layer.weight.item(), layer.bias.item()

    def load():
        layer.load_state_dict({"weight": pt.full((1, 1), 5.0), "bias": pt.ones(3)[[7]]}, assign=assign)
        pt.sync()

    with pytest.raises(IndexError, match="7"):
        load()
    assert (layer.weight.item(), layer.bias.item()) == before


def test_extra_state_is_saved_and_loaded(tmp_path):
    class Counter(nn.Module):
        count = 0

        def get_extra_state(self):
            return {"count": self.count}

        def set_extra_state(self, state):
            self.count = state["count"]

    saved, loaded = (nn.Sequential(nn.Linear(1, 1), Counter()) for _ in range(2))
    saved[1].count = 7
    assert [*saved.state_dict()] == ["0.weight", "0.bias", "1._extra_state"]
    pt.save(saved.state_dict(), tmp_path / "state.safetensors")
    loaded.load_state_dict(pt.load(tmp_path / "state.safetensors"))
    assert loaded[1].count == 7
    assert loaded[1].load_state_dict({}, strict=False).missing_keys == ["_extra_state"]


@pytest.mark.parametrize("dim", [-1, 0, (0, -1)])
def test_normalize_takes_any_axes(dim):
    x = np.arange(1.0, 7.0).reshape(2, 3)
    expected = x / np.linalg.norm(x, axis=dim, keepdims=True)
    np.testing.assert_allclose(nn.functional.normalize(pt.asarray(x), dim=dim).numpy(), expected)


@pytest.mark.parametrize(("norm_type", "expected"), [(1, 9), (3, 99 ** (1 / 3)), ("inf", 4)])
def test_clipping_by_other_norms(norm_type, expected):
    weights = [nn.Parameter(pt.zeros((1, 2))), nn.Parameter(pt.zeros(()))]
    weights[0].grad, weights[1].grad = pt.asarray([[2.0, -4.0]]), pt.asarray(3.0)
    assert nn.utils.clip_grad_norm_(weights, 1, norm_type).item() == pytest.approx(expected)
    assert weights[1].grad.item() == pytest.approx(3 / expected)


def test_functions_of_each_dimension_have_their_own_name_and_signature():
    conv3d = nn.functional.conv3d
    assert pickle.loads(pickle.dumps(conv3d)) is conv3d
    assert list(inspect.signature(conv3d).parameters)[:2] == ["input", "weight"]
    assert "depth, height, width" in conv3d.__doc__
