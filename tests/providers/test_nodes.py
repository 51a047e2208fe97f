"""What a plugin sees of a graph, and that the guide describes all of it."""

import ast
import re
from pathlib import Path

import pelton as pt

ROOT = Path(__file__).parents[2]
F32, I64, BOOL, UNKNOWN = 11, 4, 0, -(2**63) + 1


def guide():
    """By operation, the attributes in its row."""
    reference = (ROOT / "docs/plugins.md").read_text().partition("\n## Nodes\n")[2]
    rows = [line.split("|")[1:] for line in reference.splitlines() if line.startswith("| `")]
    return {op: set(re.findall(r"`(\w+)`", row[2])) for row in rows for op in re.findall(r"`(\w+)`", row[0])}


def nodes_of(function, plugin, capfd):
    plugin("table.supports = print_node")
    with pt.default_device("example"), pt.providers.fallback():
        function()
    pt.sync()
    return ast.literal_eval(f"[{capfd.readouterr().out}]")


def test_a_plugin_sees_types_and_attributes(plugin, capfd):
    def work():
        x = pt.asarray([[1.0, 2.0, 3.0]] * 2)
        pt.sum(x, axis=1, keepdims=True), x[:, ::-2], pt.full((2,), 1.5), pt.full((), -7), x > x
        pt.jit(lambda x: -x, dynamic={"x": {0: "rows"}})(x)

    matrix, nodes = (F32, [2, 3], 24), nodes_of(work, plugin, capfd)
    for node in [
        ("sum", [matrix], [(F32, [2, 1], 8)], {"axes": [1], "keep_dims": [1]}),
        ("slice", [matrix], [(F32, [2, 2], 16)], {"starts": [0, 2], "steps": [1, -2], "lens": [2, 2]}),
        ("full", [], [(F32, [2], 8)], {"value": [1.5]}),
        ("full", [], [(I64, [], 8)], {"value": [-7]}),
        ("greater", [matrix, matrix], [(BOOL, [2, 3], 6)], {}),
        ("negative", [(F32, [UNKNOWN, 3], 0)], [(F32, [UNKNOWN, 3], 0)], {}),
    ]:
        assert node in nodes


def test_a_training_step_shows_nothing_that_the_guide_lacks(plugin, capfd):
    nn, functional = pt.nn, pt.nn.functional

    def work():
        model = nn.Sequential(
            *(nn.Conv2d(1, 2, 3), nn.BatchNorm2d(2), nn.ReLU(), nn.Conv2d(2, 2, 1), nn.MaxPool2d(2), nn.Dropout()),
            *(nn.LayerNorm(2), nn.GELU(approximate="tanh"), nn.Linear(2, 2)),
        )
        y = model(pt.randn(2, 1, 6, 6))
        y = functional.scaled_dot_product_attention(y, y, y, is_causal=True).reshape(2, -1)
        functional.cross_entropy(pt.cumulative_sum(pt.sort(y), axis=1), pt.randint(0, 8, (2,))).backward()
        pt.optim.AdamW(model.parameters()).step()

    nodes, described = nodes_of(work, plugin, capfd), guide()
    assert {"conv_weight_grad", "attention_grad", "gelu_tanh_grad", "adam", "random"} <= {op for op, *_ in nodes}
    assert [op for op, _, _, given in nodes if op not in described or not set(given) <= described[op]] == []
