"""Every row of the table, with `n` as a dynamic size: one trace gives what eager code does at each `n`."""

import pytest

import pelton as pt
from conformance.harness import Trial, is_supported
from conformance.table import CASES
from twins import assert_same

# Here `n` decides a float's rounding, a stride, a number of steps or of groups, or a kernel's scale.
FROZEN = {"arange of floats", "einsum ii->i", "cumulative_prod along 1", "avg_pool3d", "attention of width n"}


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_one_trace_serves_every_size(case):
    def values_and_gradients(a=None, b=None, c=None, d=None):
        tensors = [x for x in (a, b, c, d) if x is not None]
        results = case.call(*tensors)
        tracked = [(result * result).sum() for result in results if result.requires_grad]
        variables = [x for x in tensors if x.requires_grad]
        return results, tracked and pt.autograd.grad(sum(tracked), variables, materialize_grads=True)

    dynamic = {
        name: {axis: "n" for axis, size in enumerate(data.shape.split()) if size == "n"}
        for name, data in zip("abcd", case.operands, strict=False)
    }
    compiled = pt.jit(values_and_gradients, dynamic=dynamic)
    dtypes = [*filter(is_supported, case.dtypes)]
    if not dtypes or not is_supported(case.gives):
        pytest.skip(f"{pt.get_default_device()} does not support its dtypes")
    dtype = dtypes[-1]
    for n in (n for n in (17, 8, 33, 20, 65) if n in case.sizes):
        tensors = Trial(None, case, dtype, n).tensors(dtype, "contiguous")
        tensors = [pt.Tensor(x, case.differentiable and x.dtype.is_floating_point) for x in tensors]
        assert_same(compiled(*tensors), values_and_gradients(*tensors), 1e-6)
    assert compiled.traces == 1 or case.name in FROZEN, compiled.explain()
