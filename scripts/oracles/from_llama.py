"""Expected values from llama.cpp, in float32 on the CPU."""

import functools
import json
import subprocess
import tempfile
from pathlib import Path
from typing import Any

import gguf
import numpy as np
import safetensors.numpy
from numpy.typing import NDArray
from values import Failure, Result, Values


class Llama:
    def __init__(self, prefix: Path, scratch: Path) -> None:
        self._prefix, self._scratch = prefix, scratch

    @functools.cached_property
    def _program(self) -> Path:
        include, lib = self._prefix / "include", self._prefix / "lib"
        if not (include / "llama.h").exists():
            raise Failure(f"{self._prefix} has no llama.cpp; run `.ci/llama --install`, or give --llama")
        program, source = self._scratch / "llama_prefill", Path(__file__).with_name("llama_prefill.c")
        libraries = [f"-L{lib}", f"-Wl,-rpath,{lib}", "-lllama", "-lggml", "-lggml-base"]
        subprocess.run(["cc", source, "-o", program, f"-I{include}", *libraries], check=True)
        return program

    def run(self, model: Path, tokens: list[int]) -> Result:
        """`model` is a folder with model.gguf, or a Hugging Face folder of RWKV6Qwen2."""
        out = Path(tempfile.mkdtemp(dir=self._scratch))
        file = out / "f32.gguf"
        if (model / "model.gguf").exists():
            _dequantise(model / "model.gguf", file)
        else:
            _convert_rwkv6qwen2(model, file)
        command: list[str | Path] = [self._program, self._prefix / "lib", file, out, *map(str, tokens)]
        version = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout.strip()
        return Result(f"llama.cpp with {version} in float32", _arrange(out, file, len(tokens)))


def _finish(writer: gguf.GGUFWriter) -> None:
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _dequantise(source: Path, target: Path) -> None:
    """llama.cpp would round the inputs of a quantised product to 8 bits, so it gets exact float32 weights."""
    reader = gguf.GGUFReader(source)
    writer = gguf.GGUFWriter(target, reader.fields["general.architecture"].contents())
    for name, field in reader.fields.items():
        if not name.startswith("GGUF.") and name != "general.architecture":
            writer.add_key_value(name, field.contents(), *field.types)
    for tensor in reader.tensors:
        writer.add_tensor(tensor.name, gguf.dequantize(tensor.data, tensor.tensor_type))
    _finish(writer)


def _convert_rwkv6qwen2(folder: Path, target: Path) -> None:
    config = json.loads((folder / "config.json").read_text())
    weights = safetensors.numpy.load_file(folder / "model.safetensors")
    writer = gguf.GGUFWriter(target, "rwkv6qwen2")
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(0)
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_wkv_head_size(config["hidden_size"] // config["num_attention_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_token_shift_count(1)
    writer.add_time_mix_extra_dim(config["lora_rank_tokenshift"])
    writer.add_time_decay_extra_dim(config["lora_rank_decay"])
    writer.add_vocab_size(config["vocab_size"])
    writer.add_tokenizer_model("none")

    def add(name: str, weight: NDArray[Any]) -> None:
        writer.add_tensor(name, np.ascontiguousarray(weight, np.float32))

    # The checkpoint stacks its five token-shift mixes as r, k, v, w, g, and llama.cpp as w, k, v, r, g.
    order = ["rkvwg".index(mix) for mix in "wkvrg"]
    for i in range(config["num_hidden_layers"]):
        old, new = f"model.layers.{i}.self_attn.time_", f"blk.{i}.time_mix_"
        add(f"{new}lerp_x.weight", weights.pop(f"{old}maa_x"))
        add(f"{new}lerp_fused.weight", np.stack([weights.pop(f"{old}maa_{mix}") for mix in "wkvrg"]))
        down = weights.pop(f"{old}maa_w1").T
        add(f"{new}w1.weight", down.reshape(5, -1, down.shape[1])[order].reshape(down.shape))
        add(f"{new}w2.weight", weights.pop(f"{old}maa_w2")[order].swapaxes(1, 2))
        add(f"{new}decay.weight", weights.pop(f"{old}decay"))
        add(f"{new}decay_w1.weight", weights.pop(f"{old}decay_w1").T)
        add(f"{new}decay_w2.weight", weights.pop(f"{old}decay_w2").T)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.RWKV6QWEN2, config["num_hidden_layers"])
    for name, weight in weights.items():
        if not (renamed := names.get_name(name, (".weight", ".bias"))):
            raise Failure(f"{folder}: gguf-py has no name for {name}")
        add(renamed, weight)
    _finish(writer)


def _arrange(out: Path, model: Path, count: int) -> Values:
    """Gives the files that llama_prefill wrote the names and axes of the stored datasets."""
    fields = gguf.GGUFReader(model).fields
    family = fields["general.architecture"].contents()
    settings = {name.removeprefix(f"{family}."): field.contents() for name, field in fields.items()}
    hidden = settings["embedding_length"]
    raw = {file.name: np.fromfile(file, np.float32) for file in out.iterdir() if file != model}

    values: Values = {"logits": raw["logits"].reshape(count, -1)}
    for i in range(settings["block_count"] - settings.get("nextn_predict_layers", 0)):
        values[f"layer_out/{i}"] = raw[f"l_out-{i}" if f"l_out-{i}" in raw else "h_pre_norm"].reshape(
            count, -1
        )
        if f"cache_k_l{i}" in raw:  # keys are [cell, head, size], and values [head, size, cell]
            heads = settings["attention.head_count_kv"]
            heads = heads[i] if isinstance(heads, list) else heads
            size = settings.get("attention.key_length") or hidden // settings["attention.head_count"]
            values[f"state/{i}/k"] = raw[f"cache_k_l{i}"].reshape(-1, heads, size)[:count]
            values[f"state/{i}/v"] = raw[f"cache_v_l{i}"].reshape(heads, size, -1).transpose(2, 0, 1)[:count]
        if (window := raw.get(f"cache_r_l{i}")) is not None:
            if "wkv.head_size" in settings:
                values[f"state/{i}/shift"] = window.reshape(-1, hidden)
            else:  # [channel, taps - 1]
                taps = settings.get("ssm.conv_kernel") or settings["shortconv.l_cache"]
                values[f"state/{i}/conv"] = window.reshape(-1, taps - 1).T
        if (state := raw.get(f"cache_s_l{i}")) is not None:  # [head, value, key], except in RWKV6
            if size := settings.get("wkv.head_size"):
                state = state.reshape(-1, size, size)
            else:
                state = state.reshape(settings["ssm.time_step_rank"], -1, settings["ssm.state_size"])
            values[f"state/{i}/recurrent"] = state if family == "rwkv6qwen2" else state.swapaxes(1, 2)
    return values
