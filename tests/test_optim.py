"""The optimizers, against their published algorithms in NumPy."""

import copy
import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import pelton as pt
from pelton import nn
from pelton.nn import functional as F
from pelton.optim import SGD, Adam, AdamW, Optimizer, lr_scheduler
from pelton.optim.optimizer import required


def sgd_reference(weight, grads, lr, momentum=0, dampening=0, weight_decay=0, nesterov=False, maximize=False):
    velocity = None
    for grad in grads:
        grad = (-grad if maximize else grad) + weight_decay * weight
        if momentum:
            velocity = grad if velocity is None else momentum * velocity + (1 - dampening) * grad
            grad = grad + momentum * velocity if nesterov else velocity
        weight = weight - lr * grad
    return weight


def adam_reference(weight, grads, lr, betas=(0.9, 0.999), eps=1e-8, weight_decay=0, shrink=0, **flags):
    mean = square = most = 0
    for step, grad in enumerate(grads, start=1):
        grad = (-grad if flags.get("maximize") else grad) + weight_decay * weight
        mean = betas[0] * mean + (1 - betas[0]) * grad
        square = betas[1] * square + (1 - betas[1]) * grad**2
        most = np.maximum(most, square) if flags.get("amsgrad") else square
        direction = mean / (1 - betas[0] ** step) / (np.sqrt(most / (1 - betas[1] ** step)) + eps)
        weight = weight * (1 - lr * shrink) - lr * direction
    return weight


def adamw_reference(weight, grads, weight_decay=0.01, **settings):
    return adam_reference(weight, grads, shrink=weight_decay, **settings)


REFERENCES = {SGD: sgd_reference, Adam: adam_reference, AdamW: adamw_reference}
each_optimizer = pytest.mark.parametrize(
    ("kind", "settings"),
    [
        (SGD, {}),
        (SGD, {"momentum": 0.9, "weight_decay": 0.1}),
        (SGD, {"momentum": 0.9, "dampening": 0.5}),
        (SGD, {"momentum": 0.8, "nesterov": True, "maximize": True, "weight_decay": 0.1}),
        (Adam, {}),
        (Adam, {"betas": (0.5, 0.6), "amsgrad": True, "eps": 0.01}),
        (Adam, {"weight_decay": 0.1, "maximize": True}),
        (AdamW, {}),
        (AdamW, {"betas": (0.0, 0.5), "weight_decay": 0.3, "amsgrad": True, "maximize": True}),
    ],
)


def leaf(values, dtype=None):
    return pt.asarray(values, dtype=dtype, requires_grad=True)


def step_with(optimizer, grad):
    for group in optimizer.param_groups:
        for param in group["params"]:
            param.grad = pt.asarray(grad, dtype=param.dtype)
    optimizer.step()


def values_in(optimizer):
    params = [param for group in optimizer.param_groups for param in group["params"]]
    return [x.tolist() for param in params for x in (param, *optimizer.state[param].values())]


@each_optimizer
@pytest.mark.parametrize(("dtype", "tolerance"), [(pt.float32, 2e-6), (pt.float64, 1e-13)])
@pytest.mark.parametrize("shape", [(), (0, 2), (5, 7), (70_001,)])
def test_steps_follow_the_algorithm(kind, settings, dtype, tolerance, shape):
    start, *grads = np.random.default_rng(0).uniform(-1, 1, (7, *shape)).astype(np.float32).astype(np.float64)
    # Adam is ill-conditioned where the decay cancels the gradient.
    grads = [grad + np.copysign(0.5, grad) for grad in grads]
    param = leaf(start, dtype)
    optimizer = kind([param], lr=0.05, **settings)
    for grad in grads:
        step_with(optimizer, grad)
    assert (param.dtype, param.is_leaf, param.requires_grad) == (dtype, True, True)
    assert_allclose(param.numpy(), REFERENCES[kind](start, grads, lr=0.05, **settings), rtol=0, atol=tolerance)


@pytest.mark.parametrize("dtype", [pt.float16, pt.bfloat16])
def test_half_precision_weights_keep_their_dtype(dtype):
    param = leaf([1.0, 2.0], dtype)
    step_with(Adam([param], lr=0.25), [1.0, -4.0])
    assert (param.dtype, param.tolist()) == (dtype, [0.75, 2.25])


each_half = pytest.mark.parametrize("dtype", [pt.float16, pt.bfloat16])


def half_spacing(dtype):
    return pt.finfo(dtype).eps / 2


@each_optimizer
@each_half
@pytest.mark.parametrize("compiled", [False, True])
def test_half_precision_weights_follow_the_algorithm_and_round_once(kind, settings, dtype, compiled):
    # The squares of these gradients underflow and overflow in float16.
    start, grad = [1.0, -2.0, 0.5, 3.0], pt.asarray([0, 2**-14, 2**-10, 512], dtype=dtype)
    param = leaf(start, dtype)
    optimizer = kind([param], lr=1e-4, **settings)
    step = pt.jit(optimizer.step) if compiled else optimizer.step
    for _ in range(40):
        param.grad = grad
        step()
    expected = REFERENCES[kind](np.array(start), [np.array(grad.tolist())] * 40, lr=1e-4, **settings)
    assert {value.dtype for value in optimizer.state[param].values()} == {pt.float32}
    assert_allclose(optimizer.state[param]["master_weight"].numpy(), expected, rtol=1e-5)
    assert_allclose(param.tolist(), expected, rtol=half_spacing(dtype))


@each_half
@pytest.mark.parametrize("kind", [SGD, Adam])
def test_small_updates_add_up_and_a_changed_weight_is_respected(kind, dtype):
    param = leaf([1.0, 1.0], dtype)
    optimizer = kind([param], lr=1e-4)
    for step in range(400):
        if step == 200:
            with pt.no_grad():
                param[1] = 0.25
        step_with(optimizer, [1.0, 1.0])
    assert_allclose(param.tolist(), [0.96, 0.23], rtol=half_spacing(dtype))


@each_optimizer
@each_half
def test_half_precision_training_resumes_to_the_bit(kind, settings, dtype, tmp_path):
    optimizer = kind([leaf([1.0, 2.0], dtype)], lr=1e-3, **settings)
    step_with(optimizer, [1e-4, -1.0])
    pt.save(optimizer.state_dict(), tmp_path / "state")
    resumed = kind([leaf(optimizer.param_groups[0]["params"][0].tolist(), dtype)])
    resumed.load_state_dict(pt.load(tmp_path / "state"))
    for each in (optimizer, resumed):
        step_with(each, [1e-4, 3.0])
    assert values_in(resumed) == values_in(optimizer)


def test_a_state_with_half_precision_moments_and_no_master_weight_loads():
    param = leaf([1.0], pt.float16)
    optimizer = Adam([param], lr=0.25, betas=(0.5, 0.5))
    moments = {"exp_avg": pt.asarray([1.0], dtype=pt.float16), "exp_avg_sq": pt.asarray([2.0], dtype=pt.float16)}
    optimizer.load_state_dict(optimizer.state_dict() | {"state": {0: {"step": pt.asarray(1.0), **moments}}})
    step_with(optimizer, [2.0])
    assert (param.item(), optimizer.state[param]["exp_avg_sq"].dtype) == (0.75, pt.float32)


def test_groups_have_their_own_settings_which_are_read_at_each_step():
    first, second, third = leaf([0.0]), leaf([0.0]), leaf([0.0])
    optimizer = SGD([{"params": [first]}, {"params": second, "lr": 2}], lr=1)
    step_with(optimizer, [1.0])
    optimizer.param_groups[0]["lr"] = 8
    optimizer.add_param_group({"params": iter([third]), "maximize": True})
    step_with(optimizer, [1.0])
    assert [first.item(), second.item(), third.item()] == [-9, -4, 1]


def test_a_parameter_without_a_gradient_is_left_alone():
    used, unused = leaf([1.0]), leaf([1.0])
    optimizer = AdamW([used, unused], weight_decay=0.5)
    used.sum().backward()
    optimizer.step()
    assert used.item() < unused.item() == 1
    assert list(optimizer.state_dict()["state"]) == [0]


def test_a_parameter_under_two_names_is_updated_once():
    param = leaf([0.0])
    with pytest.warns(UserWarning, match="duplicate parameters"):
        optimizer = SGD([("encoder", param), ("decoder", param)], lr=1)
    step_with(optimizer, [1.0])
    assert param.item() == -1
    assert optimizer.param_groups[0]["param_names"] == ["encoder"]


def test_a_step_changes_neither_the_gradient_nor_an_earlier_value():
    param = leaf([1.0, 2.0])
    earlier = param.detach().clone()
    optimizer = SGD([param], lr=1, momentum=0.5, maximize=True)
    step_with(optimizer, [3.0, 4.0])
    optimizer.step()
    assert (earlier.tolist(), param.grad.tolist(), param.tolist()) == ([1, 2], [3, 4], [8.5, 12])


def test_zero_grad():
    param, unused = leaf([1.0]), leaf([1.0])
    optimizer = SGD([param, unused])
    param.grad = pt.asarray([np.nan])
    optimizer.zero_grad(set_to_none=False)
    assert (param.grad.tolist(), unused.grad) == ([0], None)
    optimizer.zero_grad()
    assert param.grad is None


def test_a_closure_is_recorded_even_under_no_grad():
    param = leaf(3.0)

    def closure():
        loss = param * param
        loss.backward()
        return loss

    with pt.no_grad():
        loss = SGD([param], lr=0.25).step(closure)
    assert (loss.item(), param.item()) == (9, 1.5)


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda p: SGD(p), TypeError, "iterable of tensors"),
        (lambda p: SGD(nn.Linear(1, 1)), TypeError, r"model\.parameters\(\)"),
        (lambda p: SGD([{"params": {p}}]), TypeError, "order of a set"),
        (lambda p: SGD([1.0]), TypeError, "only optimize tensors, not float"),
        (lambda p: SGD([{"params": [p]}, p]), TypeError, "must be a dict"),
        (lambda p: SGD([]), ValueError, "empty parameter list"),
        (lambda p: SGD([{"lr": 1}]), ValueError, "needs 'params'"),
        (lambda p: SGD([p * 2]), ValueError, "non-leaf"),
        (lambda p: SGD([{"params": [p]}, {"params": [p]}]), ValueError, "more than one parameter group"),
        (lambda p: SGD([("p", p), leaf(0.0)]), ValueError, "names to all"),
        (lambda p: SGD([p], lr=-1), ValueError, "lr must be 0 or more, not -1"),
        (lambda p: SGD([p], momentum=-1), ValueError, "momentum"),
        (lambda p: Optimizer([p], {"lr": required}), ValueError, r"required settings \['lr'\]"),
        (lambda p: SGD([p], nesterov=True), ValueError, "Nesterov"),
        (lambda p: SGD([p], momentum=0.9, dampening=0.1, nesterov=True), ValueError, "Nesterov"),
        (lambda p: Adam([p], lr=np.nan), ValueError, "lr"),
        (lambda p: Adam([p], eps=-1), ValueError, "eps"),
        (lambda p: Adam([p], betas=(0.9, 1)), ValueError, "betas"),
        (lambda p: Adam([p], betas=0.9), ValueError, "betas"),
        (lambda p: AdamW([{"params": [p], "weight_decay": -1}]), ValueError, "AdamW: weight_decay"),
        (lambda p: Adam([p], differentiable=True), NotImplementedError, "pt.grad"),
    ],
)
def test_bad_arguments(make, error, message):
    with pytest.raises(error, match=message) as caught:
        make(leaf([1.0]))
    assert isinstance(caught.value, pt.Error)


def test_a_bad_setting_in_a_later_group_stops_the_whole_step():
    first, second = leaf([1.0]), leaf([1.0])
    optimizer = SGD([{"params": [first]}, {"params": [second]}])
    optimizer.param_groups[1]["lr"] = None
    with pytest.raises(TypeError):
        step_with(optimizer, [1.0])
    assert first.item() == 1


@pytest.mark.parametrize("dtype", [pt.float32, pt.float16])
def test_a_state_that_no_longer_fits_a_later_parameter_stops_the_whole_step(dtype):
    first, second = leaf([1.0], dtype), leaf([1.0], dtype)
    optimizer = Adam([{"params": [first]}, {"params": [second]}], lr=0.5)
    step_with(optimizer, [1.0])
    optimizer.state[second]["exp_avg"] = pt.zeros(2)
    before = values_in(optimizer)
    with pytest.raises(ValueError, match="adam"):
        optimizer.step()
    assert values_in(optimizer) == before


def test_state_that_memory_cannot_hold_stops_the_whole_step():
    small, vast = leaf([1.0]), pt.Tensor(pt.ones(1).expand(1 << 46), True)
    small.grad, vast.grad = pt.ones(1), vast.detach()
    optimizer = Adam([small, vast])
    with pytest.raises(MemoryError):
        optimizer.step()
    assert small.item() == 1 and vast not in optimizer.state


def test_an_anomaly_in_a_later_update_undoes_the_whole_step():
    first, second = leaf([1.0]), leaf([3e38])
    optimizer = SGD([first, second], lr=1, momentum=0.5)
    step_with(optimizer, [0.5])
    before, second.grad = values_in(optimizer), pt.asarray([-3e38])
    with pytest.raises(pt.Error, match="sgd"), pt.detect_anomaly():
        optimizer.step()
    assert values_in(optimizer) == before


def reloaded(optimizer):
    fresh = type(optimizer)([leaf(param.numpy()) for param in optimizer.param_groups[0]["params"]])
    fresh.load_state_dict(optimizer.state_dict())
    return fresh


@each_optimizer
@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x)), reloaded])
def test_a_copy_goes_on_alike_and_apart(kind, settings, duplicate):
    optimizer = kind([leaf([1.0, 2.0])], lr=0.1, **settings)
    step_with(optimizer, [0.5, -1.0])
    twin, before = duplicate(optimizer), values_in(optimizer)
    step_with(optimizer, [2.0, 3.0])
    assert values_in(twin) == before
    step_with(twin, [2.0, 3.0])
    assert values_in(twin) == values_in(optimizer) != before


def test_a_loaded_state_takes_the_dtype_of_its_parameter():
    source, target = Adam([leaf([1.0])]), Adam([leaf([1.0], pt.float64)])
    step_with(source, [1.0])
    saved = source.state_dict()
    saved["state"][0]["step"] = 1
    target.load_state_dict(saved)
    step_with(target, [1.0])
    state = target.state_dict()["state"][0]
    assert (state["exp_avg"].dtype, state["step"].dtype, state["step"].item()) == (pt.float64, pt.float32, 2)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Adam([leaf([1.0]), leaf([1.0])]), r"groups of \[2\] parameters, but this optimizer has \[1\]"),
        (lambda: Adam([leaf([[1.0]])]), r"shape \(1,\), but its exp_avg in the state_dict has \(1, 1\)"),
        (lambda: SGD([leaf([1.0])], momentum=0.9), "has no 'betas'; was it saved from another kind of optimizer"),
    ],
)
def test_a_state_that_does_not_fit_changes_nothing(make, message):
    optimizer, other = Adam([leaf([1.0])], lr=0.5), make()
    step_with(optimizer, [1.0])
    step_with(other, np.ones(other.param_groups[0]["params"][0].shape))
    before = values_in(optimizer)
    with pytest.raises(ValueError, match=message):
        optimizer.load_state_dict(other.state_dict())
    assert (values_in(optimizer), optimizer.param_groups[0]["lr"]) == (before, 0.5)


class SignMomentum(Optimizer):
    """Written as one would for PyTorch."""

    def __init__(self, params, lr):
        super().__init__(params, {"lr": lr})

    @pt.no_grad()
    def step(self):
        for group in self.param_groups:
            for param in group["params"]:
                state = self.state[param]
                if not state:
                    state["total"] = pt.zeros_like(param)
                state["total"].add_(param.grad)
                param.sub_(group["lr"] * pt.sign(state["total"]))


def test_a_subclass_gets_groups_state_and_schedules():
    param = leaf([0.0, 0.0])
    optimizer = SignMomentum([param], lr=1)
    schedule = lr_scheduler.ExponentialLR(optimizer, 0.5)
    step_with(optimizer, [3.0, -1.0])
    schedule.step()
    step_with(optimizer, [-2.0, 2.0])
    assert param.tolist() == [-1.5, 0.5]
    assert optimizer.state_dict()["state"][0]["total"].tolist() == [1, 1]
    assert "lr: 0.5" in repr(optimizer)


class Lookup:
    """An embedding, and in another group a weight whose gradient does not depend on the batch."""

    def __init__(self, kind, settings):
        pt.manual_seed(0)
        self.apart, self.embedding = leaf([1.0, 2.0]), nn.Embedding(10, 4)
        self.optimizer = kind([{"params": [self.apart]}, {"params": self.embedding.parameters()}], lr=0.1, **settings)

    def train_on(self, indices):
        self.optimizer.zero_grad()
        (self.apart**2).sum().backward()
        (self.embedding(pt.asarray(indices)) ** 2).sum().backward()
        self.optimizer.step()

    def fail(self):
        self.train_on([1, 20])
        with pytest.raises(IndexError, match="20"):
            pt.sync()


@each_optimizer
def test_a_bad_batch_leaves_weights_and_moments_as_they_were(kind, settings):
    run, clean = Lookup(kind, settings), Lookup(kind, settings)
    run.fail()
    for indices in ([1, 2], [2, 3]):
        run.train_on(indices)
        clean.train_on(indices)
        run.fail()
        assert values_in(run.optimizer) == values_in(clean.optimizer)


def test_a_subclass_outlives_a_bad_batch():
    run = Lookup(SignMomentum, {})
    before = run.embedding.weight.numpy()
    run.fail()
    assert_array_equal(run.embedding.weight.numpy(), before)
    run.train_on([1])
    assert_allclose(run.embedding.weight[1].numpy(), before[1] - 0.1 * np.sign(before[1]), atol=1e-6)


class Training:
    def __init__(self, seed, kind, settings):
        pt.manual_seed(seed)
        self.model = nn.Sequential(nn.Linear(6, 16), nn.BatchNorm1d(16), nn.ReLU(), nn.Dropout(0.3), nn.Linear(16, 3))
        self.optimizer = kind(self.model.parameters(), **settings)
        self.schedule = lr_scheduler.OneCycleLR(self.optimizer, max_lr=0.05, total_steps=10)
        self.parts = {"model": self.model, "optimizer": self.optimizer, "schedule": self.schedule}

    def run(self, steps):
        for _ in range(steps):
            self.optimizer.zero_grad()
            F.cross_entropy(self.model(pt.randn(8, 6)), pt.randint(0, 3, (8,))).backward()
            self.optimizer.step()
            self.schedule.step()
        return {name: value.numpy().tobytes() for name, value in self.model.state_dict().items()}


@each_optimizer
def test_training_resumes_from_a_checkpoint_to_the_bit(kind, settings, tmp_path):
    expected = Training(0, kind, settings).run(10)

    stopped = Training(0, kind, settings)
    assert stopped.run(4) != expected
    state = {name: part.state_dict() for name, part in stopped.parts.items()}
    pt.save(state | {"rng": pt.get_rng_state()}, tmp_path / "checkpoint")

    resumed, checkpoint = Training(1, kind, settings), pt.load(tmp_path / "checkpoint")
    for name, part in resumed.parts.items():
        part.load_state_dict(checkpoint[name])
    pt.set_rng_state(checkpoint["rng"])
    assert resumed.run(6) == expected


def test_a_pickle_with_half_precision_moments_goes_on():
    weight = pt.nn.Parameter(pt.ones(2, dtype=pt.float16))
    optimizer = pt.optim.SGD([weight], lr=0.25, momentum=0.5)
    optimizer.state[weight]["momentum_buffer"] = pt.ones(2, dtype=pt.float16)
    weight, optimizer = pickle.loads(pickle.dumps((weight, optimizer)))
    weight.sum().backward()
    optimizer.step()
    assert weight.tolist() == [0.625, 0.625]
