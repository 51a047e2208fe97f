"""Decoders whose graph is one `If` on `use_cache_branch`, against transformers and ONNX Runtime."""

import shutil

import numpy as np
import onnxruntime as ort
import pytest
import torch
from numpy.testing import assert_allclose
from onnxruntime.quantization import quantize_dynamic

import onnx
import pelton as pt
from interop import decoders
from interop.decoders import KEY_HEADS, WIDTH

pytestmark = pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore::DeprecationWarning")
PROMPTS = ["The type of", "The type of an object", "a", "Objects are", "of the value is", "x = 1"]
TOKENS = list(range(5, 45))


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    root = tmp_path_factory.mktemp("merged")
    decoders.write_source(root / "source")
    decoders.write_concatenating(root / "source", root / "plain")
    decoders.write_merged(root / "plain", root / "float")
    decoders.write_with_builder(root / "source", root / "built", "fp32")
    decoders.write_merged(root / "built", root / "buffers")
    path = shutil.copytree(root / "float", root / "dynamic") / "onnx/model.onnx"
    quantize_dynamic(path, path, extra_options={"EnableSubgraph": True})
    return root


@pytest.fixture(scope="module")
def source(folders):
    return decoders.load_source(folders / "source")


def edited(folder, copy, edit):
    """Loads a copy, after `edit` has had its graph and the branches for the first tokens and for later ones."""
    model = onnx.load(path := shutil.copytree(folder, copy) / "onnx/model.onnx")
    branches = {attribute.name: attribute.g for attribute in model.graph.node[-1].attribute}
    edit(model.graph, branches["else_branch"], branches["then_branch"])
    onnx.save(model, path)
    return pt.text.load(copy)


def our_logits(lm):
    """Those of the first branch, and of the second."""
    sequence = lm.start()
    return np.array([sequence.feed(piece).numpy() for piece in (TOKENS[:-1], TOKENS[-1:])])


def runtimes_logits(folder):
    session, logits = ort.InferenceSession(folder / "onnx/model.onnx"), []
    names = [port.name for port in session.get_inputs() if port.name.startswith("past")]
    pasts = [np.zeros((1, KEY_HEADS, 0, WIDTH), np.float32)] * len(names)
    for start, end in (0, len(TOKENS) - 1), (len(TOKENS) - 1, len(TOKENS)):
        feed = {"input_ids": np.array([TOKENS[start:end]]), "attention_mask": np.ones((1, end), np.int64)}
        feed |= {"position_ids": np.arange(start, end)[None], "use_cache_branch": np.array([start > 0])}
        found, *pasts = session.run(None, feed | dict(zip(names, pasts, strict=True)))
        logits.append(found[0, -1])
    return np.array(logits)


@pytest.mark.parametrize("form", ["float", "buffers"])
def test_logits_text_and_loss_are_those_of_transformers(folders, source, form):
    lm, (model, tokenizer), ids = pt.text.load(folders / form), source, torch.tensor([TOKENS])
    expected = model(ids, labels=ids)
    assert_allclose(our_logits(lm), expected.logits[0, -2:].detach(), atol=2e-3)
    assert lm.loss([TOKENS]).item() == pytest.approx(expected.loss.item(), rel=1e-5)
    prompts = [torch.tensor([tokenizer.encode(prompt)]) for prompt in PROMPTS[:3]]
    answers = [model.generate(prompt, max_new_tokens=12, do_sample=False)[0, prompt.shape[1] :] for prompt in prompts]
    texts = [tokenizer.decode(answer, skip_special_tokens=True) for answer in answers]
    assert [lm.generate(prompt, 12) for prompt in PROMPTS[:3]] == lm.generate(PROMPTS[:3], 12) == texts
    assert lm._has_buffers == (form == "buffers")


def test_a_dynamically_quantized_answer_does_not_depend_on_other_prompts(folders):
    lm, alone = pt.text.load(folders / "dynamic"), []
    for prompt in PROMPTS:
        lm._idle.clear()
        alone.append(lm.generate(prompt, 24))
    assert lm.generate(PROMPTS, 24) == [lm.generate(prompt, 24) for prompt in PROMPTS] == alone


@pytest.mark.parametrize("form", ["float", "dynamic"])
def test_lora_trains_both_branches_and_the_saved_folder_runs_in_onnx_runtime(folders, form, tmp_path):
    lm, losses = pt.text.load(folders / form), []
    assert len(lm.add_lora(4, alpha=8)) == 7 * decoders.LAYERS
    optimizer = pt.optim.AdamW([weight for weight in lm.parameters() if weight.requires_grad], lr=0.01)
    for _ in range(15):
        optimizer.zero_grad()
        (loss := lm.loss([[*TOKENS, 99]])).backward()
        optimizer.step()
        losses.append(loss.item())
    assert losses[-1] < 0.5 * losses[0]
    lm.save(tmp_path)
    logits, theirs = our_logits(lm), runtimes_logits(tmp_path)
    assert theirs.argmax(1).tolist() == [TOKENS[-1], 99]
    for other in theirs, our_logits(pt.text.load(tmp_path)):
        errors = np.linalg.norm(other - logits, axis=1) / np.linalg.norm(logits, axis=1)
        assert errors.max() < (0.1 if form == "dynamic" else 1e-3)


@pytest.mark.parametrize("form", ["float", "dynamic"])
def test_branches_with_weights_of_their_own_generate_but_refuse_to_train(folders, form, tmp_path):
    def unshare(graph, _, later):
        matrix = next(tensor for tensor in graph.initializer if tensor.dims == [96, 160])
        later.initializer.append(matrix)
        later.initializer[-1].name = "own"
        for node in later.node:
            node.input[:] = ["own" if name == matrix.name else name for name in node.input]

    lm = edited(folders / form, tmp_path / "model", unshare)
    lm.add_lora(4)
    assert np.isfinite(our_logits(lm)).all()
    with pytest.raises(pt.Error, match=r"do not share their weights.*lora_A.*not merged"):
        lm.loss([TOKENS])


def test_equal_codes_in_each_branch_share_an_adapter(folders, tmp_path):
    def move_inward(graph, *branches):
        for branch in branches:
            branch.initializer.extend(tensor for tensor in graph.initializer if tensor.dims == [96, 160])
        for tensor in [tensor for tensor in graph.initializer if tensor.dims == [96, 160]]:
            graph.initializer.remove(tensor)

    lm = edited(folders / "dynamic", tmp_path / "model", move_inward)
    assert lm.add_lora(4) == pt.text.load(folders / "dynamic").add_lora(4)


def test_logits_are_computed_only_where_they_are_wanted(folders, tmp_path, monkeypatch):
    vocabulary, ids = 512 * 96, np.arange(600) % 500

    def widen(graph, *branches):
        [head] = (tensor for tensor in graph.initializer if tensor.dims == [96, 512])
        head.CopyFrom(onnx.numpy_helper.from_array(np.tile(onnx.numpy_helper.to_array(head), 96), head.name))
        for part in graph, *branches:
            part.output[0].type.tensor_type.shape.dim[2].dim_value = vocabulary

    monkeypatch.setattr(pt.text._loss, "_CHUNK_LOGITS", vocabulary * 32)
    lm = edited(folders / "float", tmp_path / "model", widen)
    lm.add_lora(4)
    for work in lambda: lm.start().feed(ids), lambda: lm.loss(ids[None]).backward():
        # The first run also compiles, and keeps copies of the head's matrix.
        work()
        pt.sync()
        pt.reset_peak_memory()
        before = pt.memory_stats()["live_bytes"]
        work()
        pt.sync()
        assert pt.memory_stats()["peak_bytes"] - before < len(ids) * vocabulary * 4 / 2
