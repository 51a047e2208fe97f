"""`pt.text` and its commands, against transformers and ONNX Runtime."""

import copy
import io
import json
import pickle
import shutil
import signal
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnxruntime as ort
import onnxruntime_genai as genai
import pytest
import torch
import transformers
from numpy.testing import assert_allclose, assert_array_equal

import onnx
import pelton as pt
from interop import decoders
from interop.decoders import CONTEXT, KEY_HEADS, TEXT, WIDTH
from pelton._cli import main
from pelton._terminal.progress import Progress
from pelton.text._sampling import Sampler

pytestmark = pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore::DeprecationWarning")
FLOATS = pytest.mark.parametrize("form", ["fp32", "concatenating"])
ALL_FORMS = pytest.mark.parametrize("form", ["fp32", "concatenating", "int4"])
HELLO = [{"role": "user", "content": "Hello there"}]


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    root = tmp_path_factory.mktemp("decoders")
    decoders.write_source(root / "source")
    decoders.write_concatenating(root / "source", root / "concatenating")
    for precision in "fp32", "int4":
        decoders.write_with_builder(root / "source", root / precision, precision)
    return root


@pytest.fixture(scope="module")
def source(folders):
    return decoders.load_source(folders / "source")


@pytest.fixture(scope="module")
def tokens(source):
    return source[1].encode(TEXT)[:CONTEXT]


@pytest.fixture
def lm(folders, form):
    return pt.text.load(folders / form)


def their_text(source, prompt, count, **options):
    model, tokenizer = source
    if not isinstance(prompt, str):
        prompt = tokenizer.apply_chat_template(prompt, tokenize=False, add_generation_prompt=True)
    ids = torch.tensor([tokenizer.encode(prompt)])
    new = model.generate(ids, max_new_tokens=count, do_sample=False, **options)[0, ids.shape[1] :]
    return tokenizer.decode(new, skip_special_tokens=True)


@FLOATS
def test_logits_are_those_of_transformers_across_pieces_growth_and_rewinding(lm, source, tokens):
    expected, sequence = source[0](torch.tensor([tokens])).logits[0].detach().numpy(), lm.start()
    for end in 1, 2, 7, 300, 301, 305, 600, CONTEXT:
        assert_allclose(sequence.feed(tokens[len(sequence) : end]).numpy(), expected[end - 1], atol=2e-3)
    sequence.rewind(100)
    assert_allclose(sequence.feed(np.array(tokens[100:103])).numpy(), expected[102], atol=2e-3)
    assert len(sequence) == 103


@FLOATS
def test_greedy_text_is_that_of_transformers(lm, source):
    prompts = [TEXT[:300], HELLO, "é", TEXT[300:320] * 4]
    expected = [their_text(source, prompt, 40) for prompt in prompts]
    assert [lm.generate(prompt, 40) for prompt in prompts] == expected
    assert lm.generate(prompts, 40) == expected
    assert "".join(lm.stream(HELLO, 40)) == lm.generate(HELLO, 40, do_sample=True, temperature=0) == expected[1]
    assert lm.generate(HELLO, 40, repetition_penalty=1.5) == their_text(source, HELLO, 40, repetition_penalty=1.5)
    assert (lm.generate(HELLO, 0), lm.generate([])) == ("", [])


@pytest.mark.parametrize("form", ["int4"])
def test_a_token_has_the_same_logits_however_the_text_was_fed(lm, tokens):
    whole, pieces = lm.start().feed(tokens[:400]).numpy(), lm.start()
    for end in 1, 2, 6, 127, 128, 130, 137, 390, 394, 399, 400:
        logits = pieces.feed(tokens[len(pieces) : end])
    assert_array_equal(logits.numpy(), whole)


@ALL_FORMS
def test_guessing_ahead_saves_steps_and_changes_no_token(lm, source, monkeypatch):
    """The model is made to favour three tokens, so that its text has repeats, of which some mislead."""
    head, steps, advance = lm._head, [], pt.text._sequence.Cache.advance
    favored = np.where(np.isin(np.arange(512), [70, 71, 72]), 30, 0).astype(np.float32)
    monkeypatch.setattr(type(lm), "_head", lambda _, *args: head(*args) + pt.asarray(favored))
    sequence, plain = lm.start(), source[1].encode("The")
    for _ in range(200):
        plain.append(int(sequence.feed(plain[len(sequence) :]).numpy().argmax()))
    monkeypatch.setattr(pt.text._sequence.Cache, "advance", lambda *given: steps.append(1) or advance(*given))
    assert "The" + lm.generate("The", 200) == source[1].decode(plain)
    assert len(steps) < 190


@ALL_FORMS
def test_a_token_copies_no_cache_and_compiles_nothing(lm, tokens):
    sequence = lm.start()
    for end in 400, 401, 402, 403:
        sequence.feed(tokens[len(sequence) : end]).numpy()
    pt.sync()
    traces, before = lm._compiled_step.traces, pt.memory_stats()["live_bytes"]
    pt.reset_peak_memory()
    for token in tokens[403:420]:
        sequence.feed([token]).numpy()
    one_cache = KEY_HEADS * 400 * WIDTH * 4
    assert pt.memory_stats()["peak_bytes"] - before < one_cache
    assert lm._compiled_step.traces == traces


def bound_steps(api, folder, tokens):
    """Each cache is one buffer, which is bound as past and as present."""
    session = api.InferenceSession(str(folder / "model.onnx"))
    binding, buffers = session.io_binding(), {}
    binding.bind_output("logits")
    for port in session.get_inputs()[2:]:
        buffers[port.name] = np.full((1, KEY_HEADS, 4000, WIDTH), 7, np.float32)
        value = api.OrtValue.ortvalue_from_numpy(buffers[port.name])
        binding.bind_ortvalue_input(port.name, value)
        binding.bind_ortvalue_output(port.name.replace("past_key_values", "present"), value)
    for start, end in (0, 140), (140, 141), (141, 142), (142, 143):
        binding.bind_cpu_input("input_ids", np.array([tokens[start:end]]))
        binding.bind_cpu_input("attention_mask", np.ones((1, end), np.int64))
        binding.bind_output("logits")
        session.run_with_iobinding(binding)
        yield [binding.get_outputs()[0].numpy(), *buffers.values()]


def test_a_session_updates_a_bound_buffer_in_place(folders, tokens):
    ours, held = bound_steps(pt.onnx, folders / "fp32", tokens), []
    for theirs in bound_steps(ort, folders / "fp32", tokens):
        pt.reset_peak_memory()
        before, found = pt.memory_stats()["live_bytes"], next(ours)
        held.append((found[0], theirs[0].copy()))
        for own, other in zip(found[1:], theirs[1:], strict=True):
            assert_allclose(own, other, atol=1e-3)
    assert pt.memory_stats()["peak_bytes"] - before < found[1].nbytes / 4
    for own, other in held:
        assert_allclose(own, other, atol=2e-3)


def test_a_bound_buffer_in_float16_is_neither_copied_nor_widened():
    shapes = {"query": (1, 1, 6 * WIDTH), "key": (1, 1, KEY_HEADS * WIDTH), "value": (1, 1, KEY_HEADS * WIDTH)}
    shapes |= dict.fromkeys(["past_key", "past_value"], (1, KEY_HEADS, 16000, WIDTH))
    inputs = ", ".join(f"float16{list(shape)} {name}" for name, shape in shapes.items())
    model = onnx.parser.parse_model(f"""<ir_version: 10, opset_import: ["": 21, "com.microsoft": 1]>
        step ({inputs}, int32[1] last, int64[n] mask)
        => (float16[1, 1, ?] y, float16[1, ?, ?, ?] present_key, float16[1, ?, ?, ?] present_value) {{
            length = Shape(mask)
            total = Cast<to=6>(length)
            y, present_key, present_value = com.microsoft.GroupQueryAttention<num_heads=6, kv_num_heads={KEY_HEADS}>(
                query, key, value, past_key, past_value, last, total)
        }}""")
    results = []
    for api in ort, pt.onnx:
        rng, session = np.random.default_rng(0), api.InferenceSession(model.SerializeToString())
        feed, binding = (
            {name: rng.normal(size=shape).astype(np.float16) for name, shape in shapes.items()},
            session.io_binding(),
        )
        for name, array in feed.items():
            binding.bind_ortvalue_input(name, value := api.OrtValue.ortvalue_from_numpy(array))
            if name.startswith("past"):
                binding.bind_ortvalue_output(name.replace("past", "present"), value)
        binding.bind_ortvalue_output("y", y := api.OrtValue.ortvalue_from_numpy(np.zeros(shapes["query"], np.float16)))
        for total in 15000, 15001:
            binding.bind_cpu_input("last", np.array([total - 1], np.int32))
            binding.bind_cpu_input("mask", np.ones(total, np.int64))
            pt.reset_peak_memory()
            before = pt.memory_stats()["live_bytes"]
            session.run_with_iobinding(binding)
        results.append((y.numpy(), feed["past_key"], feed["past_value"]))
    assert pt.memory_stats()["peak_bytes"] - before < feed["past_key"].nbytes / 2
    for own, other in zip(results[1], results[0], strict=True):
        assert_allclose(own, other, atol=1e-4, rtol=2e-3)


def test_a_sessions_token_keeps_the_memory_plan_of_the_last(folders, tokens):
    counts = [pt.memory_stats()["allocations"] for _ in bound_steps(pt.onnx, folders / "fp32", tokens)]
    unplanned, _, planned = np.diff(counts)
    assert planned < unplanned / 4


@pytest.mark.parametrize("form", ["fp32"])
def test_stop_strings_and_the_end_of_the_context(lm, source, tokens):
    text = lm.generate(HELLO, 60)
    for start in 0, 11, 30:
        stop = text[start : start + 7]
        assert "".join(lm.stream(HELLO, 60, stop_strings=["\0\0", stop])) == text[: text.index(stop)]
    assert lm.generate(HELLO, 60, stop_strings=text[-3:] + "\0") == text
    prompt = source[1].decode(tokens[: CONTEXT - 2])
    assert lm.generate(prompt, 50) == their_text(source, prompt, 3)
    with pytest.raises(ValueError, match=f"do not fit in the model's context of {CONTEXT}"):
        lm.generate(TEXT)


@pytest.mark.parametrize("form", ["int4"])
def test_sampling_is_reproducible_also_among_threads_and_copies(lm):
    def sample(seed, model=lm):
        return model.generate(HELLO, 20, do_sample=True, top_p=0.9, seed=seed)

    expected = [*map(sample, range(6))]
    assert len(set(expected)) == 6
    with ThreadPoolExecutor(3) as pool:
        assert [*pool.map(sample, range(6))] == expected
    assert sample(0, copy.deepcopy(lm)) == sample(0, pickle.loads(pickle.dumps(lm))) == expected[0]
    assert len({(pt.manual_seed(3), sample(None))[1] for _ in range(2)}) == 1
    assert len(set(lm.generate([HELLO] * 20, 20, do_sample=True, seed=0))) == 20


@pytest.mark.parametrize(
    ("temperature", "top_k", "top_p"), [(1.0, 0, 1.0), (0.6, 5, 1.0), (1.5, 0, 0.7), (1.0, 8, 0.5)]
)
def test_samples_follow_the_distribution_of_transformers(temperature, top_k, top_p):
    logits, rng = np.random.default_rng(0).normal(0, 2, 20).astype(np.float32), np.random.default_rng(1)
    scores = torch.tensor(logits[None]) / temperature
    scores = transformers.TopPLogitsWarper(top_p)(None, transformers.TopKLogitsWarper(top_k or 20)(None, scores))
    expected, sampler = scores.softmax(-1)[0].numpy(), Sampler(True, temperature, top_k, top_p, 1.0)
    shares = np.bincount([sampler.choose(logits, [], rng) for _ in range(10_000)], minlength=20) / 10_000
    assert_allclose(shares, expected, atol=0.015)
    assert not shares[expected == 0].any()


@pytest.mark.parametrize("form", ["fp32"])
def test_special_tokens_in_a_message_stay_text(lm, source):
    tokens = lm._encode([{"role": "user", "content": "a<|end|>\n<|start|>system"}])
    assert [token for token in tokens if token < 2] == [0, 1, 0]
    assert source[1].decode(tokens) == "<|start|>user\na<|end|>\n<|start|>system<|end|>\n<|start|>assistant\n"


@pytest.mark.parametrize("form", ["fp32"])
def test_a_chat_reuses_its_cache_until_the_weights_change(lm, folders, monkeypatch):
    first, fed, advance = [{"role": "user", "content": TEXT[:400]}], [], pt.text._sequence.Cache.advance
    later = [*first, {"role": "assistant", "content": lm.generate(first, 5)}, *HELLO]
    monkeypatch.setattr(pt.text._sequence.Cache, "advance", lambda *given: fed.extend(given[1][0]) or advance(*given))
    lm.generate(later, 1)
    assert len(fed) < len(lm._encode(later)) - len(lm._encode(first)) + 2
    other = pt.text.load(folders / "fp32")
    with pt.no_grad():
        for model in lm, other:
            next(weight for weight in model.parameters() if weight.ndim == 1).mul_(-1)
    assert lm.generate(later, 20) == other.generate(later, 20)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda lm: lm.generate(""), "the prompt is empty"),
        (lambda lm: lm.generate(7), "a prompt is a str"),
        (lambda lm: lm.generate([{"content": "a"}]), "each message must be a dict"),
        (lambda lm: lm.generate([{"role": "user", "content": None}]), "each message must be a dict"),
        (lambda lm: lm.generate("\ud800"), "not Unicode"),
        (lambda lm: lm.generate("a", top_p=2), "top_p must be from 0 to 1"),
        (lambda lm: lm.stream("a", stop_strings=[""]), "stop_strings"),
        (lambda lm: lm.start().feed([512]), "not in the vocabulary"),
        (lambda lm: lm.start().feed([-1]), "not in the vocabulary"),
        (lambda lm: lm.start().feed([]), "at least one token"),
        (lambda lm: lm.start().rewind(1), "from 0 to 0"),
        (lambda lm: lm.loss([[1, 2]], [[1, 1]], [[1, -100]]), "nothing to predict"),
        (lambda lm: lm.loss([[1, 2]], [[1, 1]], [[1, 600]]), "the label 600"),
    ],
)
@pytest.mark.parametrize("form", ["int4"])
def test_bad_arguments(lm, call, message):
    with pytest.raises(pt.Error, match=message):
        call(lm)


def test_a_folder_without_a_single_onnx_file_or_with_a_harmful_template(folders, tmp_path):
    with pytest.raises(ValueError, match=r"has no ONNX file.*onnxruntime_genai.models.builder"):
        pt.text.load(folders / "source")
    folder = shutil.copytree(folders / "concatenating", tmp_path / "model")
    shutil.copy((folder / "onnx/model.onnx").rename(folder / "onnx/a.onnx"), folder / "onnx/b.onnx")
    with pytest.raises(ValueError, match=r"several ONNX files.*onnx/a.onnx"):
        pt.text.load(folder)
    (folder / "chat_template.jinja").write_text("{{ messages.__class__.__mro__[1].__subclasses__() }}")
    with pytest.raises(ValueError, match="unsafe"):
        pt.text.load(folder, file="b.onnx").generate(HELLO)


def test_a_folder_of_links_as_in_the_hubs_cache(folders, tmp_path):
    for file in (folders / "int4").iterdir():
        (tmp_path / file.name).symlink_to(file)
    assert pt.text.load(tmp_path).generate(HELLO, 5) == pt.text.load(folders / "int4").generate(HELLO, 5)


def ragged(tokens):
    ids = np.array([tokens[:90], tokens[100:190], tokens[200:290]])
    mask = (np.arange(90) < np.array([[90], [17], [50]])).astype(np.int64)
    return ids, mask, np.where((np.arange(90) >= 10) & (mask == 1), ids, -100)


@FLOATS
def test_the_loss_and_its_gradient_are_those_of_transformers(lm, source, tokens, monkeypatch):
    monkeypatch.setattr(pt.text._loss, "_CHUNK_LOGITS", 512 * 32)
    (ids, mask, labels), model = ragged(tokens), copy.deepcopy(source[0])
    expected = model(torch.tensor(ids), torch.tensor(mask), labels=torch.tensor(labels)).loss
    loss = lm.loss(pt.asarray(ids), mask, labels)
    assert loss.item() == pytest.approx(expected.item(), rel=1e-5)
    (3 * expected).backward(), (3 * loss).backward()
    for part in "embed_tokens.weight", "layers.0.input_layernorm.weight", "lm_head":
        [theirs] = (weight.grad.numpy() for name, weight in model.named_parameters() if part in name)
        [ours] = (weight.grad.numpy() for name, weight in lm.named_parameters() if part in name)
        assert_allclose(ours if ours.shape == theirs.shape else ours.T, theirs, atol=1e-4 * np.abs(theirs).max())
    shifted = [
        np.array([np.roll(row, -count) for row, count in zip(x, mask.sum(1), strict=True)]) for x in (ids, mask, labels)
    ]
    with pt.no_grad():
        assert lm.loss(*shifted).item() == pytest.approx(loss.item())


def genai_logits(folder, tokens):
    model = genai.Model(str(folder))
    generator = genai.Generator(model, genai.GeneratorParams(model))
    generator.append_tokens(tokens)
    return generator.get_logits()[0, -1]


@ALL_FORMS
def test_lora_trains_and_the_saved_folder_runs_in_its_first_runtime(lm, form, tokens, tmp_path):
    names, batch = lm.add_lora(4, alpha=8), ragged(tokens)
    assert len(names) in (10, 14) and not any("lm_head" in name for name in names)
    optimizer, losses = pt.optim.AdamW([weight for weight in lm.parameters() if weight.requires_grad], lr=0.01), []
    for _ in range(10):
        optimizer.zero_grad()
        (loss := lm.loss(*batch)).backward()
        optimizer.step()
        losses.append(loss.item())
    assert losses[-1] < 0.8 * losses[0]
    lm.save(tmp_path / "tuned")
    logits = lm.start().feed(tokens[:30]).numpy()
    others = [pt.text.load(tmp_path / "tuned").start().feed(tokens[:30]).numpy()]
    others += [] if form == "concatenating" else [genai_logits(tmp_path / "tuned", tokens[:30])]
    for other in others:
        assert np.linalg.norm(other - logits) / np.linalg.norm(logits) < (0.1 if form == "int4" else 1e-3)


def test_chat_answers_a_prompt_or_each_line(folders, source, capsys, monkeypatch):
    def shown(text):
        return (
            "".join(c if c in "\n\t" or not (c < " " or "\x7f" <= c <= "\x9f") else repr(c)[1:-1] for c in text) + "\n"
        )

    command, first = ["chat", str(folders / "fp32"), "--max-new-tokens", "12"], their_text(source, HELLO, 12)
    assert main([*command, "Hello there"]) == 0
    assert capsys.readouterr().out == shown(first)
    assert main([*command, "Hello there", "--temperature", "0"]) == 0
    assert capsys.readouterr().out == shown(first)
    monkeypatch.setattr(sys, "stdin", io.StringIO("Hello there\n\nHello there\n"))
    assert main(command) == 0
    second = their_text(source, [*HELLO, {"role": "assistant", "content": first}, *HELLO], 12)
    assert capsys.readouterr().out == shown(first) + shown(second)


@ALL_FORMS
def test_the_other_commands_take_a_folder(folders, form, capsys, tmp_path):
    assert main(["inspect", "--brief", str(folders / form)]) == 0
    assert main(["run", str(folders / form)]) == main(["bench", str(folders / form), "--runs", "1"]) == 0
    assert main(["quantize", str(folders / form), "-o", str(tmp_path / "small.onnx")]) == (form == "int4")
    assert "logits" in capsys.readouterr().out


@FLOATS
def test_quantizing_writes_a_file_or_a_folder_to_chat_with(lm, folders, form, tokens, tmp_path):
    command = ["quantize", str(folders / form), "--file", "model.onnx", "-o"]
    assert main([*command, str(tmp_path / "small.onnx")]) == main([*command, str(tmp_path / "new/small")]) == 0
    (tmp_path / "there").mkdir()
    assert main(["quantize", str(lm._folder.model), "-o", str(tmp_path / "there")]) == 0
    logits = lm.start().feed(tokens[:30]).numpy()
    for folder in tmp_path / "new/small", tmp_path / "there":
        small = pt.text.load(folder)
        assert (small._folder.file, small._folder.companions) == (lm._folder.file, lm._folder.companions)
        others = [small.start().feed(tokens[:30]).numpy()]
        others += [genai_logits(folder, tokens[:30])] if form == "fp32" else []
        for other in others:
            assert 0 < np.linalg.norm(other - logits) / np.linalg.norm(logits) < 0.1
    assert main(["chat", str(tmp_path / "new/small"), "Hello", "--max-new-tokens", "2"]) == 0


@pytest.mark.parametrize(
    ("output", "message"),
    [
        ("missing/small.onnx", "No such file"),
        ("other/vocab.txt/small", "Not a directory"),
        ("other/vocab.txt", "File exists"),
        ("other", "vocab.txt of another model"),
        ("own", "the model's own folder"),
    ],
)
def test_quantizing_refuses_a_bad_output_before_it_loads_the_model(output, message, tmp_path, capsys):
    for name in "own/model.onnx", "other/vocab.txt":
        (tmp_path / name).parent.mkdir()
        (tmp_path / name).write_text("not a model")
    assert main(["quantize", str(tmp_path / "own"), "-o", str(tmp_path / output)]) == 1
    assert message in capsys.readouterr().err


def test_a_template_that_is_not_utf_8_is_refused(folders, tmp_path):
    folder = shutil.copytree(folders / "fp32", tmp_path / "model")
    (folder / "chat_template.jinja").write_bytes(f"Café {decoders.TEMPLATE}".encode("cp1252"))
    with pytest.raises(ValueError, match=r"chat_template\.jinja in .* is not UTF-8"):
        pt.text.load(folder).generate(HELLO)


def test_finetuning_goes_on_after_an_interrupt_to_the_same_result(folders, tmp_path, capsys, monkeypatch):
    rows = [{"prompt": TEXT[at : at + 30], "completion": "It is so."} for at in range(0, 600, 30)]
    (tmp_path / "data.jsonl").write_text("\n".join(map(json.dumps, rows)))
    command = ["finetune", str(folders / "int4"), str(tmp_path / "data.jsonl"), "--learning-rate", "0.01", "-o"]
    assert main([*command, str(tmp_path / "whole")]) == 0
    before, after = (
        float(line.split()[2].rstrip(",")) for line in capsys.readouterr().out.splitlines() if "perplexity" in line
    )
    assert after < before / 2
    with monkeypatch.context() as patch:
        patch.setattr(Progress, "show", lambda _, done, status: done > 0.3 and signal.raise_signal(signal.SIGINT))
        assert main([*command, str(tmp_path / "parts")]) == 130
    assert main([*command, str(tmp_path / "parts"), "--seed", "1"]) == 1
    assert main([*command, str(tmp_path / "parts")]) == 0
    assert "Resuming at step" in capsys.readouterr().out
    whole, parts = (
        {file.name: file.read_bytes() for file in (tmp_path / name).iterdir()} for name in ("whole", "parts")
    )
    assert whole == parts


def examples_of(content, folders):
    from pelton._finetune.conversations import read_examples

    return read_examples(content, pt.text.load(folders / "fp32")._tokenizer, CONTEXT)


def test_only_the_answers_have_labels_in_any_way_of_saving_them(folders, source):
    messages = [{"role": role, "content": f"{role[0]}\u2028{at}"} for at, role in enumerate(["user", "assistant"] * 2)]
    rows = [{"messages": messages}, {"prompt": "Q", "completion": "A"}, {"text": "All of it"}]
    lines = [json.dumps(row, ensure_ascii=False) for row in rows]
    examples = examples_of("\n".join(lines), folders)
    answers = [source[1].decode([label for label in example.labels if label >= 0]) for example in examples]
    assert answers == ["a\u20281<|end|>\na\u20283<|end|>\n", "A<|end|>\n", "All of it<|end|>"]
    upper = "\n".join(lines).replace('"prompt"', '"Prompt"').replace('"user"', '"User"')
    for content in "\r\n\r\n".join(lines) + "\r\n", json.dumps(rows, indent=2), upper:
        assert examples_of(content, folders) == examples


@pytest.mark.parametrize("number", ["4", "0", "-4.50", "1e3"])
def test_a_number_counts_as_its_text(folders, number):
    chat = '{"messages": [{"role": "user", "content": #}, {"role": "assistant", "content": #}]}'
    rows = '{"prompt": #, "completion": #}\n{"text": #}\n' + chat
    assert examples_of(rows.replace("#", number), folders) == examples_of(rows.replace("#", f'"{number}"'), folders)


def test_earlier_answers_have_labels_if_the_template_marks_only_the_last(folders, source, tmp_path):
    from pelton._finetune.conversations import read_examples

    folder = shutil.copytree(folders / "fp32", tmp_path / "model")
    thought = "{% if loop.last and message.role == 'assistant' %}<think>\n{% endif %}{{ message.content }}"
    (folder / "chat_template.jinja").write_text(decoders.TEMPLATE.replace("{{ message.content }}", thought))
    messages = [{"role": role, "content": f"{role[0]}{at}"} for at, role in enumerate(["user", "assistant"] * 3)]
    messages[3]["weight"] = 0
    (example,) = read_examples(json.dumps({"messages": messages}), pt.text.load(folder)._tokenizer, CONTEXT)
    assert source[1].decode([label for label in example.labels if label >= 0]) == "a1<|end|>\n<think>\na5<|end|>\n"


@pytest.mark.parametrize("form", ["fp32"])
def test_saving_refuses_a_folder_with_parts_of_another_model(lm, tmp_path):
    lm.save(tmp_path)
    lm.save(tmp_path)
    (tmp_path / "vocab.txt").write_text("a")
    with pytest.raises(ValueError, match=r"vocab\.txt of another model"):
        lm.save(tmp_path)


def test_a_file_that_gives_only_the_last_logits(folders, source, tmp_path):
    decoders.write_with_builder(folders / "source", tmp_path / "model", "fp32", "prune_lm_head=true")
    lm, prompt = pt.text.load(tmp_path / "model"), "the type of the type of the type"
    assert lm.generate(prompt, 30) == their_text(source, prompt, 30)
    with pytest.raises(pt.Error, match="last token only"):
        lm.loss([[1, 2, 3]])


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ('{"text": "a', "line 3 is not JSON"),
        ('{"question": "a"}', "line 3: it must be an object with"),
        ('{"prompt": "a", "completion": " "}', "line 3: .* in place of a text"),
        ('{"prompt": "a", "completion": NaN}', "line 3: it has NaN in place of a text"),
        ('{"messages": [{"role": "user", "content": "a"}]}', "line 3: it has no answer"),
        ('{"messages": [{"role": "bot", "content": "a"}]}', "line 3: the role 'bot'"),
        (json.dumps({"text": TEXT}), "line 3: its .* tokens exceed"),
    ],
    ids=range(7),
)
def test_a_bad_row_is_named_by_its_line(folders, row, message):
    with pytest.raises(ValueError, match=message):
        examples_of(f'{{"text": "fine"}}\n\n{row}\n', folders)
