"""SmolLM2 as its users get it: ONNX files from onnxruntime-genai's builder, and GGUF files for llama.cpp."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

from onnx_files import CACHE


def source(size: str) -> Path:
    from huggingface_hub import snapshot_download

    return Path(snapshot_download(f"HuggingFaceTB/SmolLM2-{size}-Instruct"))


def onnx_folder(size: str, precision: str = "int4") -> Path:
    """model.onnx, genai_config.json and the tokenizer. int4 is MatMulNBits in blocks of 32, at accuracy_level 4."""
    folder = CACHE / f"smollm2-{size}-{precision}"
    if not (folder / "genai_config.json").exists():
        builder = [sys.executable, "-m", "onnxruntime_genai.models.builder", "-e", "cpu", "-p", precision]
        places = ["-i", source(size), "-o", folder, "-c", CACHE / "builder"]
        subprocess.run([*builder, *places, "--extra_options", "hf_token=false"], check=True, capture_output=True)
    return folder


def gguf_file(size: str) -> Path:
    """Q4_0 throughout, which is as many bits as the ONNX file has. It has no vocabulary: it is only timed."""
    file = CACHE / f"smollm2-{size}-q4_0.gguf"
    if file.exists():
        return file
    import gguf
    from safetensors import safe_open

    config = json.loads((source(size) / "config.json").read_text())
    writer = gguf.GGUFWriter(file.with_suffix(".part"), "llama")
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(config["vocab_size"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    names, kind = (
        gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"]),
        gguf.GGMLQuantizationType.Q4_0,
    )
    with safe_open(source(size) / "model.safetensors", "pt") as weights:
        for key in weights.offset_keys():
            name, values = names.get_name(key, try_suffixes=[".weight"]), weights.get_tensor(key).float().numpy()
            if values.ndim == 2:
                writer.add_tensor(name, gguf.quantize(values, kind), raw_dtype=kind)
            else:
                writer.add_tensor(name, values)
    writer.write_header_to_file(), writer.write_kv_data_to_file(), writer.write_tensors_to_file(), writer.close()
    shutil.move(file.with_suffix(".part"), file)
    return file


if __name__ == "__main__":
    print(onnx_folder(sys.argv[1]), gguf_file(sys.argv[1]))
