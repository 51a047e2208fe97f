"""Times a four-bit language model on Pelton and its peers, in turns: reading a prompt, decoding, and LoRA training."""

import os

os.environ.update(ORT_DISABLE_TELEMETRY="1", HF_HUB_DISABLE_TELEMETRY="1", HF_HUB_DISABLE_PROGRESS_BARS="1")

import argparse
import importlib
import json
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import language_files
import numpy as np

THREADS = len(os.sched_getaffinity(0))
CAPACITY, STEPS = 2200, 32
# workload: the tokens that come first. `prompt` times those; the others time the single tokens after them.
PROMPTS = {"prompt": 256, "decode": 64, "long": 2048}
# job: (peers, of which the first gives the reference answer; Pelton's interfaces)
ENGINES = {
    "generate": (["onnxruntime", "genai", "llama.cpp"], ["pelton.onnx", "pelton.text"]),
    "lora": (["peft-float32", "peft-bfloat16"], ["pelton.text"]),
}


def text_tokens(size: str, count: int) -> list[int]:
    """Real text, since activations on random tokens are no test of quantization."""
    from pydoc_data.topics import topics

    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(str(language_files.onnx_folder(size) / "tokenizer.json"))
    return tokenizer.encode(" ".join(topics["types"].split())).ids[:count]


# Takes more tokens, and gives the logits of the next one.
Feed = Callable[[list[int]], Any]
# Begins a sequence.
Start = Callable[[], Feed]


def session(size: str, engine: str) -> Start:
    """ONNX Runtime's way: each cache is one buffer, bound as past and as present."""
    api, folder = importlib.import_module(engine), language_files.onnx_folder(size)
    shape = json.loads((folder / "genai_config.json").read_text())["model"]["decoder"]
    options = api.SessionOptions()
    options.intra_op_num_threads = THREADS
    model = api.InferenceSession(str(folder / "model.onnx"), options)
    sizes, pasts = (1, shape["num_key_value_heads"], CAPACITY, shape["head_size"]), model.get_inputs()[2:]
    caches = {port.name: api.OrtValue.ortvalue_from_numpy(np.zeros(sizes, np.float32)) for port in pasts}

    def start() -> Feed:
        binding, seen = model.io_binding(), []
        binding.bind_output("logits")
        for name, cache in caches.items():
            binding.bind_ortvalue_input(name, cache)
            binding.bind_ortvalue_output(name.replace("past_key_values", "present"), cache)

        def feed(tokens: list[int]) -> Any:
            seen.extend(tokens)
            binding.bind_cpu_input("input_ids", np.array([tokens]))
            binding.bind_cpu_input("attention_mask", np.ones((1, len(seen)), np.int64))
            binding.bind_output("logits")
            model.run_with_iobinding(binding)
            return binding.get_outputs()[0].numpy()[0, -1].copy()

        return feed

    return start


def genai(size: str, engine: str) -> Start:
    import onnxruntime_genai as og

    config = og.Config(str(language_files.onnx_folder(size)))
    config.overlay(json.dumps({"model": {"decoder": {"session_options": {"intra_op_num_threads": THREADS}}}}))
    model = og.Model(config)

    def start() -> Feed:
        params = og.GeneratorParams(model)
        params.set_search_options(max_length=CAPACITY)
        generator = og.Generator(model, params)
        return lambda tokens: (generator.append_tokens(tokens), generator.get_logits()[0, -1])[1]

    return start


def llama(size: str, engine: str) -> Start:
    """Its weights are rounded in another way, so its answers are not compared."""
    import llama_cpp as c

    model = c.llama_model_load_from_file(bytes(language_files.gguf_file(size)), c.llama_model_default_params())
    params = c.llama_context_default_params()
    params.n_ctx, params.n_threads, params.n_threads_batch = CAPACITY, THREADS, THREADS
    context = c.llama_init_from_model(model, params)

    def feed(tokens: list[int]) -> Any:
        held = (c.llama_token * len(tokens))(*tokens)
        assert c.llama_decode(context, c.llama_batch_get_one(held, len(tokens))) == 0
        return c.llama_get_logits_ith(context, -1)[:1]

    return lambda: (c.llama_memory_clear(c.llama_get_memory(context), False), feed)[1]


def text(size: str, engine: str) -> Start:
    model = importlib.import_module(engine).load(language_files.onnx_folder(size))

    def start() -> Feed:
        sequence = model.start()
        return lambda tokens: sequence.feed(tokens).numpy()

    return start


def generate(size: str, workload: str, engine: str) -> tuple[float, np.ndarray]:
    start = {"genai": genai, "llama.cpp": llama, "pelton.text": text}.get(engine, session)(size, engine)
    count = PROMPTS[workload]
    tokens, times = text_tokens(size, count + STEPS), []
    warming = start()
    for part in (tokens[:40], tokens[40:80], tokens[80:81], tokens[81:82], tokens[82:83]):
        warming(part)
    for _ in range(3 if workload == "prompt" else 1):
        feed, began = start(), time.perf_counter()
        logits = feed(tokens[:count])
        if workload == "prompt":
            times.append((time.perf_counter() - began) / count)
            continue
        for token in tokens[count:]:
            began = time.perf_counter()
            logits = feed([token])
            times.append(time.perf_counter() - began)
    return 1 / statistics.median(times), np.asarray(logits, np.float64) - np.mean(logits)


def lora(size: str, workload: str, engine: str) -> tuple[float, np.ndarray]:
    """Rank 8 on every linear layer of the blocks. Eight ragged examples, whose second halves are the answers."""
    tokens, lengths = text_tokens(size, 2000), [48, 64, 72, 90, 104, 120, 150, 192]
    ids, labels = np.zeros((8, 192), np.int64), np.full((8, 192), -100)
    mask = (np.arange(192) < np.array(lengths)[:, None]).astype(np.int64)
    for row, length in enumerate(lengths):
        ids[row, :length] = tokens[200 * row :][:length]
        labels[row, length // 2 : length] = ids[row, length // 2 : length]
    if engine == "pelton.text":
        import pelton as fw

        model = importlib.import_module(engine).load(language_files.onnx_folder(size))
        model.add_lora(8)
        loss_of = model.loss
    else:
        import torch as fw
        from peft import LoraConfig, get_peft_model
        from transformers import AutoModelForCausalLM

        body = AutoModelForCausalLM.from_pretrained(language_files.source(size), dtype=getattr(fw, engine[5:]))
        model = get_peft_model(body, LoraConfig(r=8, lora_alpha=8, target_modules="all-linear"))

        def loss_of(ids: Any, mask: Any, labels: Any) -> Any:
            return model(input_ids=ids, attention_mask=mask, labels=labels, use_cache=False).loss

    optimizer = fw.optim.AdamW([weight for weight in model.parameters() if weight.requires_grad], lr=1e-3)
    batch, times, losses = [fw.asarray(array) for array in (ids, mask, labels)], [], []
    for _ in range(4):
        began = time.perf_counter()
        optimizer.zero_grad()
        loss = loss_of(*batch)
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
        getattr(fw, "sync", lambda: None)()
        times.append(time.perf_counter() - began)
    assert losses[-1] < 0.95 * losses[0], f"the loss did not fall: {losses}"
    return sum(lengths) / min(times[1:]), np.array(losses)


def quality(size: str) -> None:
    """The four-bit file's perplexity on real text in both runtimes, and the float32 file's greedy text."""
    import onnxruntime
    import transformers

    import pelton as pt

    folder, ids = language_files.onnx_folder(size), np.reshape(text_tokens(size, 4 * 512), (4, 512))
    theirs, losses = onnxruntime.InferenceSession(folder / "model.onnx"), []
    pasts = {port.name: np.zeros((1, port.shape[1], 0, 64), np.float32) for port in theirs.get_inputs()[2:]}
    for row in ids[:, None]:
        logits = theirs.run(["logits"], {"input_ids": row, "attention_mask": np.ones_like(row), **pasts})[0][0, :-1]
        losses.append(np.logaddexp.reduce(logits, axis=1) - logits[np.arange(511), row[0, 1:]])
    with pt.no_grad():
        ours = pt.text.load(folder).loss(ids).item()
    print(f"perplexity: {np.exp(ours):.3f} in Pelton, {np.exp(np.mean(losses)):.3f} in ONNX Runtime")
    reference = transformers.pipeline("text-generation", str(language_files.source(size)), dtype="float32")
    model = pt.text.load(language_files.onnx_folder(size, "fp32"))
    for question in "Why is the sky blue?", "Write a Python function that reverses a list.", "List ten fruits.":
        chat = [{"role": "user", "content": question}]
        expected = reference(chat, max_new_tokens=64, do_sample=False)[0]["generated_text"][-1]["content"]
        print(
            f"greedy text {'equals' if model.generate(chat, 64) == expected else 'DIFFERS from'} that of transformers"
        )


def child(size: str, workload: str, engine: str) -> dict[str, Any] | None:
    done = subprocess.run([sys.executable, __file__, workload, "--size", size, "--engine", engine], capture_output=True)
    if done.returncode == 0:
        return json.loads(done.stdout.splitlines()[-1])
    print(f"{workload:8}{engine:15} did not run: {done.stderr.decode().strip().splitlines()[-1:]}")
    return None


def compare(size: str, workload: str, rounds: int, without: list[str]) -> dict[str, tuple[float, float]]:
    """Each of Pelton's interfaces over the fastest peer, and its memory over the least. A wrong answer counts as 0."""
    peers, ours = ENGINES["lora" if workload == "lora" else "generate"]
    peers = [peer for peer in peers if peer not in without]
    turns = [{engine: child(size, workload, engine) for engine in peers + ours} for _ in range(rounds)]
    best = {
        e: max((turn[e] for turn in turns), key=lambda run: run["rate"])
        for e in peers + ours
        if all(t[e] for t in turns)
    }
    reference = np.array(best[peers[0]]["answer"])
    for engine, run in best.items():
        error = (
            np.linalg.norm(run["answer"] - reference) / np.linalg.norm(reference) if engine != "llama.cpp" else np.nan
        )
        figures = f"{run['rate']:9.1f} tokens/s   peak {run['mb']:5.0f} MB   differs by {error:.0e}"
        print(f"{workload:8}{engine:15}{figures}", flush=True)
        # Activations are rounded to 8 bits in other ways, and PEFT's weights are not quantized at all.
        if engine in ours and not error < (0.25 if workload == "lora" else 0.1):
            run["rate"] = 0
    ran = [best[peer] for peer in peers if peer in best]
    fastest, least = max(run["rate"] for run in ran), min(run["mb"] for run in ran)
    return {e: (best[e]["rate"] / fastest, best[e]["mb"] / least) if e in best else (0, np.inf) for e in ours}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="+", choices=[*PROMPTS, "lora", "quality"])
    parser.add_argument("--size", choices=["135M", "360M", "1.7B"], default="360M")
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--without", nargs="+", default=[], metavar="PEER", help="peers to leave out")
    parser.add_argument("--engine", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.engine:
        rate, answer = (lora if args.workloads == ["lora"] else generate)(args.size, args.workloads[0], args.engine)
        mb = int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) / 1024
        return print(json.dumps({"rate": rate, "mb": mb, "answer": answer.tolist()}))
    subprocess.run([sys.executable, language_files.__file__, args.size], check=True, capture_output=True)
    if "quality" in args.workloads:
        args.workloads.remove("quality")
        quality(args.size)
    results = {workload: compare(args.size, workload, args.rounds, args.without) for workload in args.workloads}
    shown = (
        f"{w} {e[7:]} {speed:.2f} ({memory:.1f})" for w, each in results.items() for e, (speed, memory) in each.items()
    )
    print("speed-up over the fastest peer (memory over the least):", ", ".join(shown))


if __name__ == "__main__":
    main()
