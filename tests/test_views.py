"""A write through a view reaches its base, and a view sees its base's changes. NumPy gives the expected values."""

import gc
import weakref

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import pelton as pt
from pelton import nn
from view_programs import for_numpy, program, run

START = np.arange(96, dtype=np.float32).reshape(4, 6, 4)
eager_and_compiled = pytest.mark.parametrize("wrap", [lambda function: function, pt.jit], ids=["eager", "compiled"])


@pytest.mark.parametrize("first", range(0, 400, 50))
def test_random_programs(first):
    for seed in range(first, first + 50):
        lines, names = program(seed)
        expected = run(map(for_numpy, lines), v0=START.copy(), w=np.float32(2))
        got = run(lines, v0=pt.asarray(START), w=pt.asarray(2.0))
        for name in names:
            assert_array_equal(got[name], expected[name], "\n".join([*lines, name]))


@pytest.mark.parametrize("first", range(0, 120, 30))
def test_random_programs_of_which_the_middle_is_compiled(first):
    """Views enter the compiled function, are made and written in it, and leave it."""
    for seed in range(first, first + 30):
        lines = [line for line in program(seed, 16)[0] if not line.startswith("del")]
        before, middle, after = lines[: seed % 6], lines[seed % 6 : 10], lines[10:]
        expected = run(map(for_numpy, lines), v0=START.copy(), w=np.float32(2))
        values = run(before, v0=pt.asarray(START), w=pt.asarray(2.0))
        got = run(after, **pt.jit(lambda values, lines: run(lines, **values))(values, tuple(middle)))
        for name in expected.keys() - {"row"}:
            assert_array_equal(got[name], expected[name], "\n".join([*before, "", *middle, "", *after, name]))


@eager_and_compiled
@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("for row in x: row += 1", [[2, 3], [4, 5]]),
        ("x[0][1] = 5", [[1, 5], [3, 4]]),
        ("x[1, 0].fill_(7)", [[1, 2], [7, 4]]),
        ("nn.init.zeros_(x[0])", [[0, 0], [3, 4]]),
        ("x.detach().mul_(2)", [[2, 4], [6, 8]]),
        ("x.data.T[0].zero_()", [[0, 2], [0, 4]]),
        ("x.contiguous().view(-1)[::3] = 0", [[0, 2], [3, 0]]),
        ("x.T.view(-1)[1] = 0", [[1, 2], [0, 4]]),
        ("x.chunk(2, 1)[1].neg_()", [[1, -2], [3, -4]]),
        ("pt.flip(x, 1)[:, 0] += 10", [[1, 12], [3, 14]]),
        ("x.expand(3, 2, 2)[1, 0] = 0", [[0, 0], [3, 4]]),
        ("nn.ReLU(inplace=True)(x.sub_(3)[0])", [[0, 0], [0, 1]]),
        ("x[0] = x[1]", [[3, 4], [3, 4]]),
        ("x[:] = x.T", [[1, 3], [2, 4]]),
        ("x += x[0]", [[2, 4], [4, 6]]),
        ("pt.einsum('ii->i', x).zero_()", [[0, 2], [3, 0]]),
        ("pt.einsum('...ji', x)[0].zero_()", [[0, 2], [0, 4]]),
        ("pt.real(x)[0].zero_()", [[0, 0], [3, 4]]),
        # These are copies in NumPy or PyTorch.
        ("x.T.reshape(-1).zero_()", [[1, 2], [3, 4]]),
        ("x.T.contiguous().zero_()", [[1, 2], [3, 4]]),
        ("x[[0]].zero_()", [[1, 2], [3, 4]]),
        ("x.flip(0).zero_()", [[1, 2], [3, 4]]),
        ("pt.einsum('ij->i', x[:, :1]).zero_()", [[1, 2], [3, 4]]),
    ],
)
def test_everyday_writes(wrap, line, expected):
    x = pt.asarray([[1.0, 2], [3, 4]])
    wrap(lambda x: run([line], x=x, nn=nn, pt=pt)["x"])(x)
    assert x.tolist() == expected


def test_a_broadcast_view_follows_its_base_but_refuses_changes():
    x = pt.zeros(2)
    rows = x.expand(3, 2)
    x += 1
    with pytest.raises(RuntimeError, match="broadcast view"):
        rows += 1
    assert (rows.tolist(), x.tolist()) == ([[1, 1]] * 3, [1, 1])


def test_views_outlive_their_base_together():
    left, right = (lambda x: (x[:2], x[1:]))(pt.zeros(3))
    left += 1
    assert right.tolist() == [1, 0]


def test_a_detached_tensor_keeps_neither_tape_nor_gradient():
    class Marker:
        def __call__(self, grad):
            return grad

    loss, marker = (pt.ones(2, requires_grad=True) * 2).sum(), Marker()
    loss.register_hook(marker)
    kept, reference = [loss.detach(), loss.detach()], weakref.ref(marker)
    del loss, marker
    gc.collect()
    kept[0] += 1
    assert reference() is None and kept[1].item() == 5


@eager_and_compiled
def test_a_gradient_and_its_views_change_together(wrap):
    weight = nn.Parameter(pt.ones((2, 2)))
    weight.grad = grad = pt.zeros((2, 2))
    row = grad[0]

    def step():
        (weight * 3).sum().backward()
        seen = row.sum()
        weight.grad[1].zero_()
        return seen

    step = wrap(step)
    assert [step().item(), step().item()] == [6, 12]
    assert weight.grad is grad and grad.tolist() == [[6, 6], [0, 0]]
    weight.grad.zero_()
    assert row.tolist() == [0, 0]


@eager_and_compiled
def test_weights_in_one_flat_buffer_train_it(wrap):
    flat = pt.ones(6)
    first, second = nn.Parameter(flat[:4].view(2, 2)), nn.Parameter(pt.zeros(2))
    second.data = flat[4:]
    optimizer = pt.optim.SGD([first, second], lr=1, momentum=0.5)

    def step():
        optimizer.zero_grad()
        (first.sum() + 2 * second.sum()).backward()
        optimizer.step()

    step = wrap(step)
    step(), step()
    assert flat.tolist() == [-1.5] * 4 + [-4] * 2
    flat.zero_()
    assert first.tolist() == [[0, 0], [0, 0]]


@eager_and_compiled
@pytest.mark.parametrize("owner", [lambda model: model, lambda model: pt.optim.SGD(model.parameters())])
def test_zero_grad_keeps_gradients_in_their_flat_buffer(wrap, owner):
    model, flat = nn.Linear(2, 1), pt.ones(3)
    model.weight.grad, model.bias.grad = flat[:2].view(1, 2), flat[2:]
    owner = owner(model)

    @wrap
    def step(x):
        owner.zero_grad(set_to_none=False)
        model(x).sum().backward()

    for x in ([2.0, 3], [4.0, 5]):
        step(pt.asarray(x))
        assert flat.tolist() == [*x, 1]


@eager_and_compiled
@pytest.mark.parametrize("view", ["x[1]", "x[1].T", "x[:, ::-1, 3]", "x.reshape(-1, 40, 4)[5:]"])
@pytest.mark.parametrize("key", ["[1]", "[0, -1], 2", ":, [3, 1]", "..., [-2]", "[1, 0], [2, 5]", "1, ..., None, [2]"])
def test_a_few_picked_elements_are_written_through_a_view(wrap, view, key):
    expected = np.zeros((2, 40, 40, 40), np.float32)
    x, shape = pt.asarray(expected), eval(f"{view}[{key}]", {"x": expected}).shape
    new = np.arange(1, 1 + np.prod(shape), dtype=np.float32).reshape(shape)
    run([f"{view}[{key}] = new"], x=expected, new=new)
    wrap(lambda x, new: run([f"{view}[{key}] = new"], x=x, new=new)["x"])(x, pt.asarray(new))
    assert_array_equal(x, expected)


def test_a_picked_position_beyond_a_view_fails_though_the_base_has_it():
    x = pt.zeros(200)
    x[:100][[100]] = 1
    with pytest.raises(IndexError, match="100"):
        x.tolist()


def test_a_failed_update_through_a_view_leaves_a_weight_as_it_was():
    weight = nn.Parameter(pt.ones((2, 2)))
    failed = pt.ones(2)[pt.asarray([0, 5])]
    weight.data[0].add_(failed)
    assert weight.tolist() == [[1, 1], [1, 1]]
    with pytest.raises(IndexError):
        pt.sync()


def test_a_view_in_a_branch_and_a_loop_follows_its_base():
    def count(x, flag):
        head = x[:1]

        def body(total):
            seen = head.sum()
            x[0] += 1
            return total + seen

        total = pt.while_loop(lambda total: total < 6, body, pt.zeros(()))
        pt.cond(flag, lambda: head.mul_(2).sum(), lambda: head.sum())
        return total, head * 1

    compiled = pt.jit(count)
    for flag, last in ((True, 8), (False, 4)):
        x = pt.zeros(2)
        assert [each.tolist() for each in (*compiled(x, pt.asarray(flag)), x)] == [6, [last], [last, 0]]


def test_a_checkpoint_replays_writes_through_a_view_whose_base_has_changed_since():
    state, weight = pt.ones((2, 2)), pt.ones(2, requires_grad=True)
    first = state[0]

    def block(weight):
        first.add_(1)
        state[1].add_(first)
        return (weight * state.sum(0)).sum()

    loss = pt.checkpoint(block, weight)
    state *= 10
    loss.backward()
    assert (weight.grad.tolist(), first.tolist(), state.tolist()) == ([5, 5], [20, 20], [[20, 20], [30, 30]])


def test_no_part_of_a_split_batch_changes_the_batch():
    batch = pt.full((4, 1), -1.0)
    result = pt.parallel.DataParallel(nn.ReLU(inplace=True), pt.parallel.cpu_devices(2))(batch)
    assert (result.tolist(), batch.tolist()) == ([[0]] * 4, [[-1]] * 4)


def test_disjoint_views_share_a_trace_and_overlapping_ones_get_their_own():
    @pt.jit
    def add(target, source):
        target += 1
        return source * 1

    x = pt.zeros((3, 2))
    assert [add(x[row], x[row - 1]).tolist() for row in range(3)] == [[0, 0], [1, 1], [1, 1]]
    assert add.traces == 1
    for start in (1.0, 5.0):
        y = pt.full(3, start)
        assert add(y[:2], y[1:]).tolist() == [start + 1, start]
    assert add.traces == 2
    assert add(y[:2], y[:2]).tolist() == [7, 7]
    with pytest.raises(ValueError, match="shares elements"):
        add.compile(pt.zeros(2), pt.zeros(2))(y[:2], y[1:])


def test_a_compiled_function_writes_through_a_view_at_a_dynamic_position():
    @pt.jit(dynamic={"at": "p"})
    def append(cache, at):
        cache[0][at].fill_(1)
        return cache[0, : at + 1]

    cache = pt.zeros((2, 4))
    filled = [append(cache, at) for at in range(3)][-1]
    filled *= 2
    assert cache.tolist() == [[2, 2, 2, 0], [0] * 4] and append.traces == 1


def test_a_failed_update_of_data_leaves_a_weight_as_it_was():
    weight = pt.ones(2, requires_grad=True)
    weight.data -= pt.ones(2)[pt.asarray([0, 5])]
    assert weight.tolist() == [1, 1]
    with pytest.raises(IndexError):
        pt.sync()


@pytest.mark.parametrize(
    "line",
    [
        "for row in rows: row += 1",
        "for at in range(99): x[at] += 1",
        "for at in range(99): flat[at] = 1",
        "x[0] += x[1] + 1; x[1] += x[0]; x[2].copy_(x[1])",
        "x[:90][[0, 7], 0] = 1",
    ],
)
def test_a_small_write_copies_no_base(line):
    x = pt.zeros((100, 4096))
    names = {"x": x, "rows": [*x], "flat": x.view(-1)}
    pt.sync()
    pt.reset_peak_memory()
    before = pt.memory_stats()["live_bytes"]
    exec(line, names)
    pt.sync()
    assert pt.memory_stats()["peak_bytes"] - before < x.nbytes / 4 and x[0, 0].item() == 1


def test_another_library_writes_to_the_whole_family():
    x = pt.zeros((2, 2))
    row, column = x[0], x[:, 0]
    np.from_dlpack(row)[0] = 7
    assert (x.tolist(), column.tolist()) == ([[7, 0], [0, 0]], [7, 0])


def test_a_diagonal_of_dynamic_size_can_be_written():
    @pt.jit(dynamic={"x": {0: "n", 1: "n"}})
    def with_jitter(x):
        x = x * 1
        pt.linalg.diagonal(x).add_(2)
        return x

    for size in (2, 3):
        assert_array_equal(with_jitter(pt.ones((size, size))), 1 + 2 * np.eye(size))


def test_a_listed_number_that_does_not_fit_is_refused():
    x = pt.zeros(2, dtype=pt.uint8)
    for write in (x.copy_, lambda values: x.__setitem__(slice(None), values)):
        with pytest.raises(OverflowError):
            write([1, 300])
    x[:] = [1, 200]
    assert x.tolist() == [1, 200]
