"""A small decoder with random weights, in floats and quantized, against the CPU."""

import json

import numpy as np
import pytest
import tokenizers

import onnx
import pelton as pt
from gpus import GPU, counting
from onnx_models import normal, with_initializers
from pelton._cli import main

VOCABULARY, HIDDEN, KEY_HEADS, WIDTH, CONTEXT = 96, 64, 2, 16, 1024
CACHE = f"float[batch, {KEY_HEADS}, past, {WIDTH}]"
# The form that onnxruntime-genai's builder writes.
GRAPH = f"""
<ir_version: 9, opset_import: ["": 18, "com.microsoft": 1]>
decoder (int64[batch, tokens] input_ids, int64[batch, all] attention_mask, {CACHE} past_key, {CACHE} past_value)
    => (float[batch, tokens, {VOCABULARY}] logits, float[] present_key, float[] present_value) {{
    x = Gather(table, input_ids)
    counts = ReduceSum<keepdims = 0>(attention_mask, second_axis)
    last = Sub(counts, one)
    lengths = Cast<to = 6>(last)
    shape = Shape(attention_mask)
    capacity = Gather(shape, one)
    total = Cast<to = 6>(capacity)
    query = MatMul(x, wq)
    key = MatMul(x, wk)
    value = MatMul(x, wv)
    mixed, present_key, present_value = com.microsoft.GroupQueryAttention
        <num_heads = 4, kv_num_heads = {KEY_HEADS}, do_rotary = 1>
        (query, key, value, past_key, past_value, lengths, total, cos, sin)
    hidden = Add(x, mixed)
    logits = MatMul(hidden, head)
}}"""
TOKENS = np.random.default_rng(0).integers(0, VOCABULARY, 700).tolist()


@pytest.fixture(scope="module", params=[None, 4, 8], ids=["float32", "4 bits", "8 bits"])
def folder(request, tmp_path_factory):
    folder, angles = tmp_path_factory.mktemp("decoder"), np.outer(range(CONTEXT), 0.5 ** np.arange(WIDTH // 2))
    sizes = {"wq": HIDDEN, "wk": KEY_HEADS * WIDTH, "wv": KEY_HEADS * WIDTH, "head": VOCABULARY}
    weights = {name: normal(HIDDEN, size, seed=ord(name[-1])) / 6 for name, size in sizes.items()}
    weights |= {"table": normal(VOCABULARY, HIDDEN), "second_axis": [1], "one": 1}
    weights |= {"cos": np.cos(angles, dtype=np.float32), "sin": np.sin(angles, dtype=np.float32)}
    onnx.save(with_initializers(onnx.parser.parse_model(GRAPH), weights), file := folder / "model.onnx")
    if request.param:
        pt.onnx.quantize(file.read_bytes(), file, request.param)
    letters = {chr(32 + token): token for token in range(VOCABULARY)}
    tokenizers.Tokenizer(tokenizers.models.BPE(letters, [])).save(str(folder / "tokenizer.json"))
    (folder / "config.json").write_text(json.dumps({"max_position_embeddings": CONTEXT}))
    return folder


def test_logits_are_those_of_the_cpu_across_pieces_and_growth(folder):
    on_cpu, on_gpu = (pt.text.load(folder, device=device).start() for device in ("cpu", GPU))
    for end in 1, 2, 7, 300, 301, 302:
        expected, found = (sequence.feed(TOKENS[len(sequence) : end]) for sequence in (on_cpu, on_gpu))
        assert found.device == pt.Device(GPU)
        np.testing.assert_allclose(found.numpy(), expected.numpy(), atol=1e-4)


def test_a_batch_of_prompts_gives_the_text_of_the_cpu(folder):
    expected, found = (pt.text.load(folder, device=it).generate(["Hello there", "A"], 6) for it in ("cpu", GPU))
    assert found == expected


def test_a_token_compiles_nothing_and_copies_no_cache(folder):
    sequence = pt.text.load(folder, device=GPU).start()
    for end in 600, 601, 602:
        sequence.feed(TOKENS[len(sequence) : end]).numpy()
    with counting() as changes:
        for token in TOKENS[602:612]:
            sequence.feed([token]).numpy()
    assert (changes["pipelines"], changes["plans"], changes["live_bytes"]) == (0, 0, 0)
    assert changes["written_bytes"] / 10 < KEY_HEADS * 600 * WIDTH * 4 / 2


def test_adapters_get_the_gradients_of_the_cpu(folder):
    def gradients(device):
        pt.manual_seed(0)
        (model := pt.text.load(folder)).add_lora(2)
        model.to(device).loss([TOKENS[:40]]).backward()
        return np.concatenate([it.grad.numpy().ravel() for it in model.parameters() if it.requires_grad])

    expected = gradients("cpu")
    np.testing.assert_allclose(gradients(GPU), expected, atol=1e-4 * np.abs(expected).max())


def test_the_commands_take_a_device(folder, tmp_path, capsys):
    def answer(device):
        (data := tmp_path / "rows.jsonl").write_text('{"text": "abcabcabc"}\n' * 4)
        with counting() as changes:
            main(
                [
                    "finetune",
                    str(folder),
                    str(data),
                    "-o",
                    str(tmp_path / device[:3]),
                    "--epochs=2",
                    f"--device={device}",
                ]
            )
            main(["chat", str(tmp_path / device[:3]), "ab", "--max-new-tokens=5", f"--device={device}"])
        assert (changes["dispatches"] > 0) == (device == GPU)
        return [line for line in capsys.readouterr().out.splitlines() if "Wrote" not in line and "tokens/s" not in line]

    assert answer(GPU) == answer("cpu")
