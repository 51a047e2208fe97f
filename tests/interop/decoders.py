"""A tiny language model with random weights, as transformers has it and in the ONNX forms that exporters write."""

import json
import shutil
import subprocess
import sys
from pydoc_data.topics import topics

import numpy as np
import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

import onnx

CONTEXT, LAYERS, KEY_HEADS, WIDTH = 640, 2, 2, 16
TEXT = " ".join(topics["types"].split())
TEMPLATE = (
    "{% for message in messages %}<|start|>{{ message.role }}\n{{ message.content }}<|end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)


def write_source(folder):
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    options = {"special_tokens": ["<|start|>", "<|end|>"], "initial_alphabet": pre_tokenizers.ByteLevel.alphabet()}
    tokenizer.train_from_iterator([TEXT], trainers.BpeTrainer(vocab_size=512, show_progress=False, **options))
    named = {"bos_token": "<|start|>", "eos_token": "<|end|>", "chat_template": TEMPLATE}
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, **named).save_pretrained(folder)
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=512, hidden_size=96, intermediate_size=160, num_hidden_layers=LAYERS, num_attention_heads=6,
        num_key_value_heads=KEY_HEADS, max_position_embeddings=CONTEXT, initializer_range=0.15,
        bos_token_id=0, eos_token_id=1,
    )  # fmt: skip
    model = transformers.LlamaForCausalLM(config)
    # An exporter would merge the norms' weights if they were all equal.
    for weight in (weight for weight in model.parameters() if weight.ndim == 1):
        torch.nn.init.uniform_(weight, 0.8, 1.2)
    model.save_pretrained(folder)


def load_source(folder):
    model = transformers.LlamaForCausalLM.from_pretrained(folder, attn_implementation="eager").eval()
    return model, transformers.AutoTokenizer.from_pretrained(folder)


def write_with_builder(source, folder, precision, *options):
    """Its GroupQueryAttention writes into a buffer."""
    builder = [sys.executable, "-m", "onnxruntime_genai.models.builder", "-e", "cpu", "-p", precision]
    places = ["-i", source, "-o", folder, "-c", folder.with_name("cache")]
    subprocess.run([*builder, *places, "--extra_options", "hf_token=false", *options], check=True, capture_output=True)


class _WrittenOut(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, input_ids, attention_mask, position_ids, *pasts):
        body, presents = self.model.model, []
        x = body.embed_tokens(input_ids)
        cos, sin = body.rotary_emb(x, position_ids)
        keys = torch.arange(attention_mask.shape[1])
        is_visible = (keys <= keys[pasts[0].shape[2] :, None]) & attention_mask[:, None, None].bool()
        mask = torch.where(is_visible, 0.0, torch.finfo(torch.float32).min)
        llama = transformers.models.llama.modeling_llama
        for layer, past_key, past_value in zip(body.layers, pasts[::2], pasts[1::2], strict=True):
            own, normal, shape = layer.self_attn, layer.input_layernorm(x), (*input_ids.shape, -1, WIDTH)
            query, key, value = (
                part(normal).view(shape).transpose(1, 2) for part in (own.q_proj, own.k_proj, own.v_proj)
            )
            query, key = llama.apply_rotary_pos_emb(query, key, cos, sin)
            presents += [torch.cat([past_key, key], 2), torch.cat([past_value, value], 2)]
            mixed = llama.eager_attention_forward(own, query, *presents[-2:], mask, own.scaling)[0]
            x = x + own.o_proj(mixed.flatten(2))
            x = x + layer.mlp(layer.post_attention_layernorm(x))
        return self.model.lm_head(body.norm(x)), *presents


def write_concatenating(source, folder):
    """It has the names, the layout of the folder and the written-out attention of optimum's files."""
    model, tokenizer = load_source(source)
    caches = [f"{layer}.{kind}" for layer in range(LAYERS) for kind in ("key", "value")]
    inputs = ["input_ids", "attention_mask", "position_ids", *(f"past_key_values.{name}" for name in caches)]
    outputs = ["logits", *(f"present.{name}" for name in caches)]
    sizes = {name: {0: "batch_size", 1: "sequence_length"} for name in ("input_ids", "position_ids", "logits")}
    sizes["attention_mask"] = {0: "batch_size", 1: "past_sequence_length + sequence_length"}
    sizes |= {name: {0: "batch_size", 2: "past_sequence_length"} for name in inputs[3:]}
    sizes |= {name: {0: "batch_size", 2: "past_sequence_length + sequence_length"} for name in outputs[1:]}
    ids, pasts = torch.ones(2, 3, dtype=torch.long), [torch.zeros(2, KEY_HEADS, 4, WIDTH) for _ in caches]
    (folder / "onnx").mkdir(parents=True)
    example = (ids, torch.ones(2, 7, dtype=torch.long), ids.clone(), *pasts)
    names = {"input_names": inputs, "output_names": outputs, "dynamic_axes": sizes}
    torch.onnx.export(_WrittenOut(model), example, folder / "onnx" / "model.onnx", dynamo=False, **names)
    tokenizer.save_pretrained(folder)
    (folder / "config.json").write_text(json.dumps(model.config.to_dict()))


def write_merged(plain, folder):
    """As in optimum's merged files, the graph is one `If`, whose branch for the first tokens ignores the past."""
    [path] = shutil.copytree(plain, folder).rglob("model.onnx")
    model = onnx.load(path)
    graph, make = model.graph, onnx.helper
    cached = make.make_graph(graph.node, "with_past", [], graph.output)
    empty = onnx.numpy_helper.from_array(np.zeros((1, KEY_HEADS, 0, WIDTH), np.float32))
    none = make.make_node("Constant", [], ["none"], value=empty)
    first = make.make_graph([none, *graph.node], "no_past", [], graph.output)
    for node in first.node:
        node.input[:] = ["none" if name.startswith("past_key_values") else name for name in node.input]
    outputs = [port.name for port in graph.output]
    graph.ClearField("node")
    graph.node.append(make.make_node("If", ["use_cache_branch"], outputs, then_branch=cached, else_branch=first))
    graph.input.append(make.make_tensor_value_info("use_cache_branch", onnx.TensorProto.BOOL, [1]))
    onnx.save(model, path)
