"""Weights whose names an exporter has made up go by those of their modules."""

import json

import numpy as np
import pytest

import onnx
import pelton as pt
from onnx import helper
from onnx_models import module, normal, stored, with_initializers
from pelton._cli import main


def chain(*layers):
    """Each layer is an operator, the name of its node, and its weights' names. All values are 4 wide."""
    nodes = [
        helper.make_node(op, [f"v{at}", *weights], [f"v{at + 1}"], name)
        for at, (op, name, *weights) in enumerate(layers)
    ]
    ports = [[helper.make_tensor_value_info(name, 1, [1, 4])] for name in ("v0", f"v{len(layers)}")]
    model = helper.make_model(helper.make_graph(nodes, "g", *ports), opset_imports=[helper.make_opsetid("", 18)])
    weights = {
        name: normal(*[4] * (2 if op in ("MatMul", "Gemm") and at == 0 else 1), seed=seed)
        for seed, (op, _, *names) in enumerate(layers)
        for at, name in enumerate(names)
    }
    return with_initializers(model, weights)


def names_in(model):
    return [name for name, _ in module(model).named_parameters()]


@pytest.mark.parametrize(
    ("layers", "expected"),
    [
        ([("MatMul", "/blocks.0/mlp/fc/MatMul", "onnx::MatMul_7")], ["blocks.0.mlp.fc.weight"]),
        ([("MatMul", "/stage/stage.1/down/down.0/MatMul", "onnx::MatMul_7")], ["stage.1.down.0.weight"]),
        ([("MatMul", "MatMul_0", "12"), ("Add", "Add_1", "fc.bias")], ["fc.weight", "fc.bias"]),
        ([("Gemm", "node_Gemm_3", "val_17", "attn.in_proj_bias")], ["attn.in_proj_weight", "attn.in_proj_bias"]),
        ([("Gemm", "/fc/Gemm", "onnx::Gemm_1", "onnx::Gemm_2")], ["fc.weight", "fc.bias"]),
        ([("MatMul", "/head/fc/MatMul", "7"), ("Add", "/head/Add", "head.bias")], ["head.fc.weight", "head.bias"]),
        (
            [("Mul", "/h.0/norm/Mul", "body.h.0.norm.weight"), ("MatMul", "/h.0/fc/MatMul", "onnx::MatMul_7")],
            ["body.h.0.norm.weight", "body.h.0.fc.weight"],
        ),
        ([("MatMul", "/fc/MatMul", "7"), ("MatMul", "/fc/MatMul_1", "fc.weight")], ["fc.weight_1", "fc.weight"]),
        ([("MatMul", "/fc/MatMul", "value_table"), ("MatMul", "MatMul_1", "val_3")], ["value_table", "val_3"]),
    ],
)
def test_the_module_is_found_in_the_node_or_the_bias(layers, expected):
    assert names_in(chain(*layers)) == expected


def test_the_module_is_found_in_a_nodes_metadata():
    model = chain(("MatMul", "node_MatMul_1", "val_0"))
    model.graph.node[0].metadata_props.add(key="pkg.torch.onnx.name_scopes", value="['', 'a.0', 'a.0.fc', 'linear']")
    assert names_in(model) == ["a.0.fc.weight"]


def two_layers():
    return chain(
        ("MatMul", "/a/fc/MatMul", "onnx::MatMul_7"),
        ("Add", "/a/fc/Add", "a.fc.bias"),
        ("MatMul", "/b/fc/MatMul", "onnx::MatMul_8"),
    )


def test_a_pattern_matches_the_module_the_files_name_or_the_node():
    model = module(two_layers())
    assert model.freeze("a.*") == ["a.fc.weight", "a.fc.bias"]
    assert model.freeze("onnx::MatMul_8") == model.freeze("/b/*") == model.add_lora(1, match="b.*") == ["b.fc.weight"]
    assert model.freeze("onnx::*.lora_A") == ["b.fc.weight.lora_A"]


def test_a_state_dict_under_the_files_names_loads():
    model = pt.nn.Sequential(module(two_layers()))
    model[0].add_lora(1, match="a.*")
    keys = {"onnx::MatMul_7": "a.fc.weight", "a.fc.bias": "a.fc.bias", "onnx::MatMul_8": "b.fc.weight"}
    keys |= {f"onnx::MatMul_7.lora_{side}": f"a.fc.weight.lora_{side}" for side in "AB"}
    state = {f"0.{old}": normal(*model[0].state_dict()[new].shape, seed=9) for old, new in keys.items()}
    model.load_state_dict(state)
    for old, new in keys.items():
        np.testing.assert_array_equal(model[0].state_dict()[new].numpy(), state[f"0.{old}"])
    with pytest.raises(ValueError, match=r"unexpected keys.*onnx::MatMul_8"):
        model.load_state_dict(model.state_dict() | {"0.onnx::MatMul_8": normal(4, 4)})


@pytest.mark.parametrize(("shape", "noise"), [((4, 4), 0), ((32, 32), 0.5), ((4, 6), 1)])
def test_a_matrix_in_pytorchs_layout_is_refused(shape, noise):
    node = helper.make_node("MatMul", ["x", "onnx::MatMul_7"], ["y"], "/fc/MatMul")
    ports = [[helper.make_tensor_value_info(name, 1, [1, size])] for name, size in zip("xy", shape, strict=True)]
    file = helper.make_model(helper.make_graph([node], "g", *ports), opset_imports=[helper.make_opsetid("", 18)])
    model = module(with_initializers(file, {"onnx::MatMul_7": (first := normal(*shape))}))
    tuned = first + noise * normal(*shape, seed=1)
    with pytest.raises(ValueError, match="is the transpose"):
        model.load_state_dict({"fc.weight": tuned.T})
    states = [{"fc.weight": value} for value in (tuned, -tuned, normal(*shape, seed=2), first * 0, first)]
    for state in states + [{"onnx::MatMul_7": tuned.T}] * (shape[0] == shape[1]):
        model.load_state_dict(state)
        np.testing.assert_array_equal(model.state_dict()["fc.weight"].numpy(), *state.values())


def test_a_saved_file_keeps_its_names_and_inspect_shows_both(tmp_path, capsys):
    module(two_layers()).save(path := tmp_path / "m.onnx")
    assert list(stored(onnx.load(path))) == list(stored(two_layers()))
    main(["inspect", str(path), "--json"])
    first = json.loads(capsys.readouterr().out)["weights"][0]
    assert (first["name"], first["name_in_file"]) == ("a.fc.weight", "onnx::MatMul_7")
