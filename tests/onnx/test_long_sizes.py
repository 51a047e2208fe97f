"""A size whose formula grows too long to follow gets a program for each value."""

import numpy as np

import pelton as pt
from onnx_models import build, module, normal, session

STAGES = 10


def model():
    """Each stage joins every third element with every fifth, which doubles the length of the size's formula."""
    stages = "".join(
        f"a{at} = Slice(x{at}, zero, end, zero, three) b{at} = Slice(x{at}, zero, end, zero, five) "
        f"x{at + 1} = Concat <axis = 0> (a{at}, b{at}) "
        for at in range(STAGES)
    )
    numbers = {"zero": 0, "end": 2**63 - 1, "three": 3, "five": 5}
    text = f"(float[n] x0) => (float[m] y) {{ {stages} y = Neg(x{STAGES}) }}"
    return build(text, **{name: np.array([value]) for name, value in numbers.items()})


def expected(x):
    for _ in range(STAGES):
        x = np.concatenate([x[::3], x[::5]])
    return -x


def test_a_session_still_compiles_and_so_does_a_module():
    prepared, compiled = session(model()), pt.jit(module(model()), dynamic={"x0": {0: "n"}})
    for x in (normal(5000), normal(3000), normal(5000, seed=1)):
        np.testing.assert_array_equal(prepared.run(None, {"x0": x})[0], expected(x))
        np.testing.assert_array_equal(compiled(x).numpy(), expected(x))
    assert "node by node" not in prepared.explain()
    assert compiled.traces == 2
