"""The types of a graph: those that disagree, those that subgraphs declare, and half precision."""

import ml_dtypes
import numpy as np
import pytest

import onnx
import pelton as pt
from onnx import helper
from onnx_models import build, floats, module, normal, perceptron, run, session

f16 = np.float16


def tied_inputs():
    """For each version of each operator, the pairs of inputs that the specification gives one type variable."""
    supported = set(pt.onnx.supported_operators())
    for schema in onnx.defs.get_all_schemas_with_history():
        opset = max(schema.since_version, 7)
        if schema.domain or schema.name not in supported or schema.deprecated:
            continue
        if onnx.defs.get_schema(schema.name, opset).since_version != schema.since_version:
            continue
        inputs = [one for one in schema.inputs if one.is_homogeneous]
        inputs += [one for one in inputs[-1:] if one.option.name == "Variadic"]
        variables = [one.type_str for one in inputs]
        if len(inputs) >= len(schema.inputs) and "Sequence" not in schema.name:
            yield schema.name, opset, variables


def problems(op, opset, codes):
    names = [f"x{at}" for at in range(len(codes))]
    ports = [helper.make_tensor_value_info(name, code, None) for name, code in zip(names, codes, strict=True)]
    graph = helper.make_graph([helper.make_node(op, names, ["y"])], op, ports, [onnx.ValueInfoProto(name="y")])
    try:
        session(helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)]))
    except pt.Error as error:
        return str(error)
    return ""


def test_inputs_are_tied_as_the_specification_ties_them():
    for op, opset, variables in tied_inputs():
        apart = [1 + variables.index(variable) % 7 for variable in variables]
        assert "mixed" not in problems(op, opset, apart), (op, opset)
        for at, variable in enumerate(variables):
            if variables.count(variable) > 1 and not variable.startswith("tensor"):
                mixed = [*apart[:at], onnx.TensorProto.DOUBLE, *apart[at + 1 :]]
                assert "mixed" in problems(op, opset, mixed), (op, opset, at)


@pytest.mark.parametrize(
    ("nodes", "cause"),
    [
        ("y = Add(x, wide)", "float32 and float64 are mixed where Add"),
        ("n = Shape(x)  y = Mul(x, n)", "float32 and int64 are mixed where Mul"),
        ("s = SequenceEmpty<dtype = 11>()  t = SequenceInsert(s, x)  y = ConcatFromSequence<axis = 0>(t)", "mixed"),
        ("y = Cast<to = 11>(x)", 'the output "y" is declared as float32, but is float64'),
        (
            "y = If<then_branch = t () => (a) { a = Abs(x) }, else_branch = e () => (b) { b = Abs(wide) }>(yes)",
            "float32 and float64 are mixed where If",
        ),
        (
            """y = Loop<body = b (int64 i, bool c, float[1] s) => (bool d, t) {
                d = Not(c)  t = Cast<to = 11>(s)
            }>("", yes, x)""",
            "float32 and float64 are mixed where Loop",
        ),
        (
            'y = Loop<body = b (int64 i, bool c, double[1] s) => (bool d, t) { d = Not(c)  t = Abs(s) }>("", yes, x)',
            'the input "s" is declared as float64, but is float32',
        ),
    ],
)
@pytest.mark.parametrize("load", [session, module])
def test_types_that_disagree_are_refused_at_loading(load, nodes, cause):
    with pytest.raises(ValueError, match=cause):
        load(build(f"(float[1] x) => (float[1] y) {{ {nodes} }}", wide=np.ones(1), yes=True))


@pytest.mark.parametrize("dtype", [pt.float16, pt.bfloat16, pt.float64])
def test_a_module_trains_in_another_precision(dtype):
    def gradient(model):
        y = model(normal(5, 4))
        y.sum().backward()
        return y.dtype, model.get_parameter("w2").grad.astype(pt.float32).numpy()

    _, expected = gradient(module(perceptron()))
    result, converted = gradient(module(perceptron()).to(dtype))
    assert result == dtype
    np.testing.assert_allclose(converted, expected, rtol=0.03, atol=0.1)
    if dtype != pt.float64:
        with pt.autocast(dtype=dtype):
            np.testing.assert_allclose(gradient(module(perceptron()))[1], expected, rtol=0.03, atol=0.1)


@pytest.mark.parametrize(
    ("nodes", "expected"),
    [
        ("y = Gemm<alpha = 0.125, transB = 1>(x, x)", [[31250]]),
        ("y = Mean(big, big, big)", [30000]),
        ("s = Mul(x, x)  t = ReduceSum(s)  n = Sqrt(t)  y = Div(x, n)", [[0.6, 0.8]]),
        ("s = Mul(x, x)  t = Transpose(s)  u = Concat<axis = 1>(t, t)  y = Sqrt(u)", [[300, 300], [400, 400]]),
        ("s = Add(x, big)  y = Sub(s, big)", [[300, 400]]),
        # A cast does not round for an operator that computes, but it does for another cast.
        ("s = Cast<to = 10>(huge)  y = Sqrt(s)", [1000]),
        ("s = Cast<to = 10>(huge)  t = Cast<to = 1>(s)  u = Sqrt(t)  y = Cast<to = 10>(u)", [np.inf]),
        # What a loop carries is rounded in each step.
        (
            """y = Loop<body = b (int64 i, bool c, float16[1] s) => (bool d, float16[1] t) {
                d = Identity(c)  t = Add(s, one)
            }>(steps, "", big)""",
            [30000],
        ),
    ],
)
def test_float16_is_rounded_only_where_it_leaves_a_graph(nodes, expected):
    stored = {"big": f16([30000]), "one": f16(1), "huge": floats([1e6]), "steps": 100}
    model, x = build(f"(float16[1, 2] x) => (float16[] y) {{ {nodes} }}", **stored), f16([[300, 400]])
    loaded = module(model)
    for y in run(model, x=x), loaded(x).numpy(), pt.jit(loaded)(pt.asarray(x)).numpy():
        np.testing.assert_array_equal(y, f16(expected), strict=True)


def test_one_operator_rounds_bfloat16_once():
    a, b, c = (np.array(x, ml_dtypes.bfloat16) for x in ([[256, 1]], [[1], [1]], [-256]))
    model = build("(bfloat16[1, 2] a) => (bfloat16[1, 1] y) { y = Gemm(a, b, c) }", b=b, c=c)
    for compiles in True, False:
        (y,) = session(model, compiles).run(None, {"a": a})
        assert (y.dtype, y.item()) == (a.dtype, 1)


def test_a_float16_file_trains_and_is_saved_as_float16(tmp_path):
    text = """(float16[n, 2] x) => (float16[n, 2] y) {
        p = Mul(x, scale)  b = BatchNormalization(p, scale, bias, mean, variance)
        s = Mul(p, p)  r = Sqrt(s)  y = Add(r, b)
    }"""
    stored = {"scale": f16([1, 2]), "bias": f16([0.5, 0.25]), "mean": f16([0, 0]), "variance": f16([1, 1])}
    model = module(build(text, **stored)).train()
    model(f16([[300, 400], [500, 200]])).sum().backward()
    np.testing.assert_allclose(model.get_parameter("scale").grad.numpy(), f16([800, 600]), rtol=2e-3, strict=True)
    model.save(tmp_path / "m.onnx")
    saved = {one.name: onnx.numpy_helper.to_array(one) for one in onnx.load(tmp_path / "m.onnx").graph.initializer}
    np.testing.assert_allclose(saved["mean"], f16([40, 60]), rtol=2e-3, strict=True)


@pytest.mark.parametrize("product", ["MatMul(rows, w)", "Gemm<transB = 1>(rows, w, bias)"])
def test_float16_tables_and_weights_are_not_widened_whole_in_each_run(product):
    table, w, bias = (normal(*shape).astype(f16) for shape in [(500, 96), (96, 96), (96,)])
    text = f"(int64[n] ids) => (float16[n, 96] y) {{ rows = Gather(table, ids)  y = {product} }}"
    prepared = session(build(text, table=table, w=w, bias=bias))
    for count in 1, 1, 1, 3, 70, 0:
        rows = table[:count].astype(float)
        expected = rows @ w if "MatMul" in product else rows @ w.T + bias
        np.testing.assert_allclose(prepared.run(None, {"ids": np.arange(count)})[0], expected, rtol=1e-3, atol=1e-4)
    text = prepared.text()
    assert all(f"float16{shape}" in text and f"float32{shape}" not in text for shape in [table.shape, w.shape]), text


def test_a_loop_body_gets_its_counter_and_condition_as_it_declares_them():
    text = """(int64 n) => (rows, flags) {
        rows, flags = Loop<body = b (int64[1] i, bool[1] c) => (bool[1] d, row, flag) {
            d = Identity(c)  row = Concat<axis = 0>(i, i)  flag = Not(c)
        }>(n, "")
    }"""
    rows, flags = run(build(text), n=np.array(2))
    assert (rows.tolist(), flags.tolist()) == ([[0, 0], [1, 1]], [[False], [False]])


@pytest.mark.parametrize(
    ("item", "nodes", "shape"),
    [
        ("item", "row = Gather(x, i)  item = Cast<to = 6>(row)", (0, 2)),
        ("int32[k, 3] item", "none = SequenceEmpty<dtype = 6>()  item = SequenceAt(none, i)", (0, 0, 3)),
    ],
)
def test_a_loop_of_no_steps_gives_the_type_of_what_it_would_collect(item, nodes, shape):
    text = f"""(float[n, 2] x) => (y) {{
        y = Loop<body = b (int64 i, bool c) => (bool d, {item}) {{ d = Identity(c)  {nodes} }}>(steps, "")
    }}"""
    model, x = build(text, steps=0), normal(0, 2)
    for y in run(model, x=x), module(model)(x).numpy():
        assert (y.dtype, y.shape) == (np.int32, shape)


def test_a_scan_of_no_steps_runs_no_step():
    text = """(int64[n] x) => (y) {
        y = Scan<num_scan_inputs = 1, body = b (int64 divisor) => (int64 q) { q = Div(one, divisor) }>(x)
    }"""
    model, x = build(text, one=1), np.arange(0)
    for y in run(model, x=x), module(model)(x).numpy():
        assert (y.dtype, y.shape) == (np.int64, (0,))


@pytest.mark.parametrize("op", ["Sigmoid", "Softmax"])
def test_integers_are_not_promoted_for_an_operator_of_floats(op):
    with pytest.raises(pt.Error, match=f"{op} needs floats, not int64"):
        session(build(f"(int64[1] x) => (int64[1] y) {{ y = {op}(x) }}")).run(None, {"x": np.array([2])})
