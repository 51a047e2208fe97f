"""The tape's behaviour. The derivative of each operation is in the conformance suite."""

import gc
import threading
import weakref

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import pelton as pt

VALUES = np.array([0.5, -1.0, 2.0])


def leaf(values=VALUES):
    return pt.asarray(values, requires_grad=True)


def test_gradients_accumulate_and_write_through():
    x = leaf()
    (x * x).sum().backward()
    (3 * x).sum().backward()
    x.grad.mul_(2)
    x.grad[0] = 7
    assert_array_equal(x.grad, [7, 2, 14])


def test_gradients_of_two_leaves_do_not_alias():
    x, y = leaf(), leaf()
    (x + y).sum().backward()
    x.grad += 1
    assert_array_equal(y.grad, [1, 1, 1])


def test_a_freed_graph_is_refused_and_a_retained_one_is_not():
    x = leaf()
    loss = pt.exp(x).sum()
    loss.backward(retain_graph=True)
    loss.backward()
    assert_allclose(x.grad, 2 * np.exp(VALUES))
    with pytest.raises(RuntimeError, match="retain_graph=True"):
        loss.backward()


def test_backward_needs_a_fitting_start():
    with pytest.raises(ValueError, match=r"shape \(3,\) needs a gradient"):
        (leaf() * 2).backward()
    with pytest.raises(ValueError, match=r"\(2,\).*\(3,\)"):
        (leaf() * 2).backward(pt.ones(2))
    with pytest.raises(RuntimeError, match="does not require a gradient"):
        pt.ones(()).backward()
    with pytest.raises(TypeError, match="only floats"):
        pt.arange(3).requires_grad_()


def test_the_tape_keeps_the_values_of_the_forward_pass():
    x, scale = leaf(), pt.asarray(VALUES)
    shared = VALUES.copy()
    loss = (x * scale * pt.asarray(shared, copy=False)).sum()
    scale += 100
    shared[:] = 0
    loss.backward()
    assert_allclose(x.grad, VALUES**2)


def test_in_place_operations_are_recorded():
    x = leaf()
    y = x * 1
    y *= x
    y[0] = 5 * x[1]
    y[1:] += x[2]
    y.sum().backward()
    assert_allclose(x.grad, [0, 2 * -1.0 + 5, 2 * 2.0 + 2])


def test_a_leaf_changes_only_off_the_tape():
    x = leaf()
    with pytest.raises(RuntimeError, match="no_grad"):
        x += 1
    with pt.no_grad():
        x += 1
    x.data *= 2
    (x * x).sum().backward()
    assert x.is_leaf
    assert_allclose(x.grad, 4 * (VALUES + 1))


@pytest.mark.parametrize("same", [lambda x: x[:], lambda x: x.reshape(3), lambda x: x.swapaxes(0, 0)])
def test_an_operation_that_changes_nothing_is_still_a_step(same):
    x = leaf()
    y = same(x)
    assert not y.is_leaf
    assert_array_equal(pt.autograd.grad((2 * y + x).sum(), y)[0], [2, 2, 2])
    with pt.no_grad():
        assert not same(x).requires_grad


def test_modes_nest_decorate_and_belong_to_their_thread():
    x, seen = leaf(), []

    @pt.no_grad()
    def generate():
        yield (x * 2).requires_grad
        with pt.enable_grad():
            seen.append((x * 2).requires_grad)

    for tracked in generate():
        seen += [tracked, (x * 2).requires_grad]
    with pt.no_grad(), pt.autocast():
        thread = threading.Thread(target=lambda: seen.extend([(x * 2).requires_grad, (pt.eye(2) @ pt.eye(2)).dtype]))
        thread.start()
        thread.join()
    assert seen == [False, True, True, True, pt.float32]


def test_threads_can_share_one_scope():
    scope, inside, leave, seen = pt.no_grad(), threading.Event(), threading.Event(), []

    def other():
        with pt.no_grad():
            with scope:
                inside.set()
                leave.wait(60)
            seen.append(pt.is_grad_enabled())

    thread = threading.Thread(target=other)
    with scope:
        thread.start()
        inside.wait(60)
    seen.append(pt.is_grad_enabled())
    leave.set()
    thread.join()
    assert seen == [True, False]


def test_pytorchs_spellings_of_the_modes():
    for decorator in (pt.no_grad, pt.inference_mode, pt.inference_mode(), pt.set_grad_enabled(False)):
        assert not decorator(pt.is_grad_enabled)()
    assert pt.is_grad_enabled()
    with pt.set_grad_enabled(False):
        assert pt.enable_grad(pt.is_grad_enabled)() and not pt.is_grad_enabled()
        pt.set_grad_enabled(True)
        assert pt.is_grad_enabled()
    assert pt.is_grad_enabled()
    for scope in (pt.autocast("cpu", dtype=pt.bfloat16), pt.autocast(device_type="cpu"), pt.autocast(pt.bfloat16)):
        with scope:
            assert (pt.eye(2) @ pt.eye(2)).dtype is pt.bfloat16


def test_backward_can_be_limited_to_some_inputs():
    x, y = leaf(), leaf()
    middle = x * y
    for _ in range(2):
        (middle * 3).sum().backward(retain_graph=True, inputs=[x, middle])
    assert_allclose(x.grad, 6 * VALUES)
    assert middle.grad.tolist() == [6] * 3 and y.grad is None


def test_a_gradient_is_one_object_until_it_is_replaced():
    x = leaf()
    x.sum().backward()
    grad = x.grad
    x.sum().backward()
    assert x.grad is grad
    grad, x.grad = weakref.ref(grad), None
    assert grad() is None


def test_detaching_in_place_makes_a_leaf():
    x = leaf()
    y = x * 2
    assert x.grad_fn is None and y.grad_fn is not None
    assert y.detach_() is y
    assert y.grad_fn is None and not y.requires_grad
    (y * x).sum().backward()
    assert_allclose(x.grad, 2 * VALUES)


def test_a_long_tape_is_walked_and_dropped_without_recursion():
    def chain():
        x = y = leaf(np.ones(1))
        for _ in range(200_000):
            y = -y
        return x, y

    x, y = chain()
    y.backward()
    assert x.grad.item() == 1
    del x, y
    chain()


class TestTransforms:
    def test_any_order(self):
        derivative = lambda x: pt.sin(x) * pt.tanh(x)  # noqa: E731
        for _ in range(4):
            derivative = pt.grad(derivative)
        f, h, at = lambda x: np.sin(x) * np.tanh(x), 1e-2, 0.7
        expected = np.dot([-1 / 6, 2, -13 / 2, 28 / 3, -13 / 2, 2, -1 / 6], f(at + h * np.arange(-3, 4))) / h**4
        result = derivative(pt.asarray(at, dtype=pt.float64))
        assert not result.requires_grad
        assert result.item() == pytest.approx(expected, rel=1e-5)

    def test_nested_calls_keep_their_variables_apart(self):
        assert pt.grad(lambda x: x * pt.grad(lambda y: x + y)(x))(pt.asarray(3.0)).item() == 1
        assert pt.grad(lambda x: pt.grad(lambda y: x * x * y)(2.0))(3.0).item() == 6

    def test_trees_argnums_and_aux(self):
        def loss(parameters, factor, unused):
            value = (parameters["w"] * parameters["b"][0]).sum() * factor
            return value, {"twice": 2 * value, "name": "aux"}

        tree = {"w": pt.asarray(VALUES), "b": [pt.asarray(2.0, dtype=pt.float64)]}
        (value, aux), (by_tree, by_unused) = pt.value_and_grad(loss, (0, 2), has_aux=True)(tree, 3, pt.ones(2))
        assert (value.item(), aux["twice"].item(), aux["name"]) == (9, 18, "aux")
        assert not value.requires_grad and not aux["twice"].requires_grad
        assert (by_tree["w"].tolist(), by_tree["b"][0].item(), by_unused.tolist()) == ([6, 6, 6], 4.5, [0, 0])

    def test_a_gradient_penalty_reaches_the_weights(self):
        weight = leaf()
        slope = pt.grad(lambda x: (weight * x * x).sum())(pt.asarray(VALUES))
        assert weight.grad is None
        (slope * slope).sum().backward()
        assert_allclose(weight.grad, 8 * VALUES**3)

    def test_grad_works_under_no_grad(self):
        with pt.no_grad():
            assert_allclose(pt.grad(lambda x: (x * x).sum())(leaf()), 2 * VALUES)

    def test_a_pullback_can_be_called_again_and_differentiated(self):
        x = pt.asarray(VALUES)
        result, pullback = pt.vjp(lambda a, b: {"product": a * b, "sum": a + b}, x, 2 * x)
        assert_allclose(result["product"], 2 * VALUES**2)
        for scale in (1, 3):
            by_a, by_b = pullback({"sum": pt.ones_like(x), "product": scale * pt.ones_like(x)})
            assert_allclose(by_a, 2 * scale * VALUES + 1)
            assert_allclose(by_b, scale * VALUES + 1)
        _, pullback = pt.vjp(pt.sin, x)
        assert_allclose(pt.grad(lambda seed: pullback(seed)[0].sum())(x), np.cos(VALUES))

    def test_refusals(self):
        with pytest.raises(TypeError, match=r"one float, not float32 of shape \(2,\)"):
            pt.grad(lambda x: x)(pt.ones(2))
        with pytest.raises(TypeError, match="only floats have gradients"):
            pt.grad(lambda x: x.sum())(pt.arange(2))
        with pytest.raises(ValueError, match="argnums"):
            pt.grad(lambda x: x, 1)(1.0)
        with pytest.raises(RuntimeError, match="allow_unused"):
            pt.autograd.grad(leaf().sum(), leaf())


class TestHooks:
    def test_they_run_in_order_and_can_be_removed_between_steps(self):
        x = leaf()
        double = x.register_hook(lambda grad: 2 * grad)
        x.register_hook(lambda grad: grad + 1)
        x.sum().backward()
        assert_array_equal(x.grad, [3, 3, 3])
        double.remove()
        double.remove()
        x.grad = None
        x.sum().backward()
        assert_array_equal(x.grad, [2, 2, 2])

    def test_an_inner_hook_sees_the_whole_gradient_once(self):
        x, seen = leaf(), []
        hidden = 2 * x
        hidden.retain_grad()
        hook = hidden.register_hook(lambda grad: (seen.append(grad.tolist()), hook.remove(), -grad)[-1])
        (hidden + 3 * hidden).sum().backward()
        assert (seen, hidden.grad.tolist(), x.grad.tolist()) == ([[4, 4, 4]], [-4, -4, -4], [-8, -8, -8])

    @pytest.mark.parametrize(
        ("hook", "error"),
        [(lambda grad: 1 // 0, ZeroDivisionError), (lambda grad: grad[:1], ValueError), (lambda grad: "", TypeError)],
    )
    def test_the_step_after_a_failing_hook_works(self, hook, error):
        x = leaf()
        handle = x.register_hook(hook)
        with pytest.raises(error):
            x.sum().backward()
        handle.remove()
        (x * x).sum().backward()
        assert_allclose(x.grad, 2 * VALUES)


class ScaledExp(pt.autograd.Function):
    @staticmethod
    def forward(ctx, x, scale):
        y = pt.exp(scale * x)
        ctx.save_for_backward(y)
        ctx.scale = scale
        return y

    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.scale * ctx.saved_tensors[0], None


class TestFunction:
    def test_an_argument_that_is_marked_dirty_becomes_the_output(self):
        class Exp(pt.autograd.Function):
            @staticmethod
            def forward(ctx, x):
                ctx.mark_dirty(x.exp_())
                ctx.save_for_backward(x)
                return x

            @staticmethod
            def backward(ctx, grad):
                return grad * ctx.saved_tensors[0]

        def f(x):
            y = x * 2
            assert Exp.apply(y) is y
            return y

        assert pt.grad(f)(0.5).item() == pytest.approx(2 * np.e)
        assert pt.grad(pt.grad(f))(0.5).item() == pytest.approx(4 * np.e)

    def test_second_derivatives_pass_through_a_saved_output(self):
        assert pt.grad(pt.grad(lambda x: ScaledExp.apply(x, 3)))(0.5).item() == pytest.approx(9 * np.exp(1.5))

    def test_several_outputs(self):
        class Split(pt.autograd.Function):
            @staticmethod
            def forward(x, y):
                assert not pt.is_grad_enabled()
                return x + y, x - y, x * 0, "text"

            @staticmethod
            def setup_context(ctx, inputs, output):
                ctx.mark_non_differentiable(output[2])

            @staticmethod
            def backward(ctx, by_sum, by_difference, by_constant, by_text):
                assert (ctx.needs_input_grad, by_sum.tolist(), by_text) == ((False, True), [0, 0, 0], None)
                return None, by_sum - by_difference

        y = leaf()
        _, difference, constant, text = Split.apply(pt.asarray(VALUES), y)
        difference.sum().backward()
        assert (y.grad.tolist(), constant.requires_grad, text) == ([-1, -1, -1], False, "text")

    @pytest.mark.parametrize(
        ("backward", "error", "message"),
        [
            (lambda ctx, grad: grad, RuntimeError, "1 gradients for 2 arguments"),
            (lambda ctx, grad: (grad[:2], None), ValueError, r"shape \(2,\)"),
            (lambda ctx, grad: {}["key"], KeyError, "key"),
        ],
    )
    def test_the_step_after_a_failing_backward_works(self, backward, error, message):
        x, broken = leaf(), type("Broken", (ScaledExp,), {"backward": staticmethod(backward)})
        with pytest.raises(error, match=message):
            broken.apply(x, 1).sum().backward()
        ScaledExp.apply(x, 1).sum().backward()
        assert_allclose(x.grad, np.exp(VALUES))

    def test_a_context_goes_with_its_output(self):
        contexts = []

        class Remembering(ScaledExp):
            @staticmethod
            def forward(ctx, x, scale):
                contexts.append(weakref.ref(ctx))
                return ScaledExp.forward(ctx, x, scale)

        y = Remembering.apply(leaf(), 1)
        assert contexts[0]() is not None
        del y
        gc.collect()
        assert contexts[0]() is None


class TestCheckpoint:
    @staticmethod
    def run(call, between=lambda model: None):
        pt.manual_seed(0)
        model = pt.nn.Sequential(pt.nn.Linear(8, 8), pt.nn.BatchNorm1d(8), pt.nn.Dropout(0.5), pt.nn.Tanh())
        loss = (call(model, call(model, pt.randn(16, 8))) ** 2).sum()
        between(model)
        loss.backward()
        return [tensor.numpy() for tensor in (loss, model[0].weight.grad, *model.buffers(), pt.rand(3))]

    def assert_as_plain(self, call, between=lambda model: None):
        for found, expected in zip(self.run(call, between), self.run(lambda f, x: f(x), between), strict=True):
            assert_allclose(found, expected, rtol=1e-6)

    def test_it_repeats_random_numbers_and_leaves_no_trace(self):
        self.assert_as_plain(pt.checkpoint)

    def test_it_nests(self):
        self.assert_as_plain(lambda f, x: pt.checkpoint(pt.checkpoint, f, x))

    def test_it_sees_the_weights_of_the_first_run(self):
        self.assert_as_plain(pt.checkpoint, lambda model: model[0].weight.data.zero_())

    def test_it_repeats_autocast(self):
        x, dtypes = leaf(np.eye(2, dtype=np.float32)), []
        with pt.autocast():
            y = pt.checkpoint(lambda x: (dtypes.append((x @ x).dtype), x @ x)[1], x)
        y.sum().backward()
        assert (dtypes, x.grad.dtype, x.grad.tolist()) == ([pt.bfloat16] * 2, pt.float32, [[2, 2], [2, 2]])

    def test_hooks_run_once_and_second_derivatives_work(self):
        x, calls = leaf(), []
        x.register_hook(calls.append)
        result = pt.checkpoint(lambda: {"cube": x * x * x, "count": 3})
        result["cube"].sum().backward()
        assert (len(calls), result["count"]) == (1, 3)
        assert pt.grad(pt.grad(lambda x: pt.checkpoint(lambda y: y * x * y, x)))(2.0).item() == 12

    def test_it_lowers_peak_memory(self):
        def block(x):
            for _ in range(8):
                x = pt.tanh(x)
            return x

        def peak(call):
            x = pt.ones(1 << 18, requires_grad=True)
            gc.collect()
            pt.sync()
            pt.reset_peak_memory()
            before = pt.memory_stats()["live_bytes"]
            for _ in range(8):
                x = call(block, x)
            x.sum().backward()
            pt.sync()
            return (pt.memory_stats()["peak_bytes"] - before) / (1 << 20)

        # In activations: 64 are kept without it; with it, 8 inputs and one block's 8.
        assert peak(lambda f, x: f(x)) >= 64
        assert peak(pt.checkpoint) <= 20


def test_autocast_rounds_products_and_keeps_float32_gradients():
    weight = leaf(np.full((2, 3), 1 + 2**-10, np.float32))
    with pt.autocast(dtype=pt.bfloat16):
        logits = pt.nn.functional.linear(pt.ones((4, 3)), weight)
        loss = pt.nn.functional.cross_entropy(logits, pt.zeros(4, dtype=pt.int64))
        with pt.autocast(enabled=False):
            assert (weight @ weight.T).dtype == pt.float32
        loss.backward()
    assert (logits.dtype, loss.dtype, weight.grad.dtype) == (pt.bfloat16, pt.float32, pt.float32)
    assert_array_equal(logits, np.full((4, 2), 3))
    assert_array_equal(weight.grad, [[-0.5] * 3, [0.5] * 3])
    with pytest.raises(TypeError, match="bfloat16 or float16"), pt.autocast(dtype=pt.int8):
        pass
