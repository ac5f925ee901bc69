"""Each format of quantised folders, as its makers' own library writes and decodes it.

usage: python tests/python/makers.py FORMAT MODEL FOLDER, which quantises the layers of a Hugging Face folder.

Weights are rounded to the nearest level, with no calibration. makers.txt lists the libraries.
"""

import copy
import functools
import importlib
import importlib.machinery
import importlib.util
import json
import shutil
import sys
import types
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file


@dataclass(frozen=True)
class Format:
    library: str
    settings: dict  # for config.json
    quantise: Callable  # a matrix, to its stored tensors by their suffixes
    decode: Callable  # and back, with every 16-bit scale widened to f32
    codes: tuple[str, ...]  # the suffixes of the tensors in which any bits are valid


def part_of(name, **stand_ins):
    """Imports one module without running its packages, which want a GPU or an older transformers."""
    top = name.partition(".")[0]
    root = Path(importlib.util.find_spec(top).submodule_search_locations[0]).parent
    for package, members in stand_ins.items():
        package = package.replace("__", ".")
        if package not in sys.modules:
            spec = importlib.machinery.ModuleSpec(package, None, is_package=True)
            spec.submodule_search_locations = [str(root.joinpath(*package.split(".")))]
            sys.modules[package] = importlib.util.module_from_spec(spec)
            vars(sys.modules[package]).update(members)
    return importlib.import_module(name)


def linear_of(weight):
    linear = torch.nn.Linear(*weight.shape[::-1], bias=False, device="meta")
    linear.weight = torch.nn.Parameter(weight, requires_grad=False)
    return linear


def mlx(mode, bits, group, dtype=torch.bfloat16, global_scale=False):
    def to_mlx(x):
        import mlx.core as mx

        return mx.array((x.float() if x.is_floating_point() else x).numpy())

    def from_mlx(x):
        import mlx.core as mx
        import numpy as np

        is_float = mx.issubdtype(x.dtype, mx.floating)
        return torch.from_numpy(np.array(x.astype(mx.float32) if is_float else x))

    def quantise(weight):
        import mlx.core as mx

        own = to_mlx(weight).astype(getattr(mx, str(dtype).removeprefix("torch.")))
        extra = {"global_scale": mx.max(mx.abs(own)).astype(mx.float32)} if global_scale else {}
        parts = map(from_mlx, mx.quantize(own, group, bits, mode, **extra))
        names = ("weight", "scales", "biases")
        stored = {k: x.to(dtype) if x.is_floating_point() else x for k, x in zip(names, parts, strict=False)}
        return stored | {name: from_mlx(x) for name, x in extra.items()}

    def decode(stored):
        import mlx.core as mx

        own = {name: to_mlx(x) for name, x in stored.items()}
        return from_mlx(
            mx.dequantize(own.pop("weight"), **own, group_size=group, bits=bits, mode=mode, dtype=mx.float32)
        )

    settings = {"quantization": {"mode": mode, "bits": bits, "group_size": group}}
    return Format("mlx", settings, quantise, decode, () if mode == "mxfp8" else ("weight",))


def transformers_fp8(block, scale_format="float"):
    settings = {"quant_method": "fp8", "weight_block_size": block, "scale_fmt": scale_format}

    def operation(name):
        from transformers import FineGrainedFP8Config
        from transformers.integrations import finegrained_fp8

        quantiser = types.SimpleNamespace(quantization_config=FineGrainedFP8Config(**settings))
        return getattr(finegrained_fp8, name)(quantiser)

    def quantise(weight):
        stored = operation("Fp8Quantize").convert({"m.weight": [weight]})
        return {name.removeprefix("m."): x for name, x in stored.items()}

    def decode(stored):
        return operation("Fp8Dequantize")._dequantize_one(
            stored["weight"], stored["weight_scale_inv"], torch.float32
        )

    return Format("transformers", {"quantization_config": settings}, quantise, decode, ("weight",))


def compressed(name, inputs=None, **weights):
    group = {"targets": ["Linear"], "weights": weights, "input_activations": inputs}

    def library():
        from compressed_tensors.compressors import BaseCompressor
        from compressed_tensors.quantization import QuantizationScheme

        return BaseCompressor.get_value_from_registry(name), QuantizationScheme(**group)

    def quantise(weight):
        from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

        compressor, scheme = library()
        rows, columns = weights.get("block_structure") or {
            "tensor": weight.shape,
            "channel": (1, weight.shape[1]),
        }.get(weights["strategy"], (1, weights.get("group_size")))
        padded = torch.nn.functional.pad(weight, (0, -weight.shape[1] % columns, 0, -weight.shape[0] % rows))
        groups = padded.unflatten(1, (-1, columns)).unflatten(0, (-1, rows))
        stored = {"weight": weight}
        if weights["strategy"] == "tensor_group":
            stored["weight_global_scale"] = generate_gparam(weight.min(), weight.max())
        stored["weight_scale"], stored["weight_zero_point"] = calculate_qparams(
            groups.amin((1, 3)), groups.amax((1, 3)), scheme.weights, stored.get("weight_global_scale")
        )
        return compressor.compress(stored, scheme)

    def decode(stored):
        compressor, scheme = library()
        wide = {k: x.float() if x.dtype == torch.bfloat16 else x for k, x in stored.items()}
        return compressor.decompress(wide, scheme)["weight"]

    settings = {
        "quant_method": "compressed-tensors",
        "format": name,
        "quantization_status": "compressed",
        "config_groups": {"group_0": group},
        "ignore": ["lm_head"],
    }
    return Format(
        "compressed_tensors", {"quantization_config": settings}, quantise, decode, ("weight_packed", "weight")
    )


def modelopt(algorithm, group=None):
    def library(name):
        # One of its modules that plays no part here asks for TorchScript, which torch has dropped.
        vars(torch.jit).setdefault("script", lambda function: function)
        return getattr(importlib.import_module("modelopt.torch.quantization.qtensor"), name)

    name = f"{algorithm.partition('_')[0]}QTensor"
    blocks = {"FP8_PB_WO": {-1: group, -2: group}}.get(algorithm, group and {-1: group})

    def quantise(weight):
        options = {
            "FP8": {},
            "FP8_PER_CHANNEL_PER_TOKEN": {"axis": 0},
            "FP8_PB_WO": {"block_sizes": blocks},
            "MXFP8": {},
        }.get(algorithm, {"block_size": group})
        codes, scale, *second = library(name).quantize(weight.float(), **options)
        stored = {"weight": codes._quantized_data.contiguous(), "weight_scale": scale}
        if algorithm == "MXFP4":
            stored["weight_scale"] = scale.view(len(weight), -1)
        return stored | ({"weight_scale_2": second[0]} if second else {})

    def decode(stored):
        codes = stored["weight"]
        shape = torch.Size([len(codes), codes.shape[1] * (2 if "FP4" in algorithm else 1)])
        return library(name)(shape, torch.float32, codes).dequantize(
            scale=stored["weight_scale"], double_scale=stored.get("weight_scale_2"), block_sizes=blocks
        )

    settings = {"quant_method": "modelopt", "quant_algo": algorithm, "group_size": group}
    return Format("modelopt", {"quantization_config": settings}, quantise, decode, ("weight",))


def awq(group):
    def library():
        return part_of("awq.modules.linear.gemm", awq={}, awq__modules={}, awq__modules__linear={})

    def quantise(weight):
        groups = weight.float().unflatten(1, (-1, group))
        least, greatest = groups.amin(2).clamp(max=0), groups.amax(2).clamp(min=0)
        scales = ((greatest - least).clamp(min=1e-4) / 15).half()
        zeros = (-least / scales).round()
        levels = ((groups / scales[..., None]).round() + zeros[..., None]).clamp(0, 15)
        rounded = ((levels - zeros[..., None]) * scales[..., None]).flatten(1)
        packed = library().WQLinear_GEMM.from_linear(
            linear_of(rounded), 4, group, scales=scales.float().T.contiguous(), zeros=zeros.T.contiguous()
        )
        return packed.state_dict()

    def decode(stored):
        codes, zeros, scales = stored["qweight"], stored["qzeros"], stored["scales"].float()
        return library().dequantize_gemm(codes, zeros, scales, 4, group).T

    settings = {"quant_method": "awq", "bits": 4, "group_size": group, "version": "gemm", "zero_point": True}
    return Format("awq", {"quantization_config": settings}, quantise, decode, ("qweight", "qzeros"))


def gptq(bits, group, act_order=False, symmetric=False, version="gptq", library="gptqmodel"):
    def gptqmodel(name):
        members = {"DEBUG_ON": False, "DEVICE_THREAD_POOL": None}
        return part_of(f"gptqmodel.{name}", gptqmodel=members, gptqmodel__models={})

    def module_for(rows, columns):
        if library == "auto_gptq":
            packages = {"auto_gptq": {}, "auto_gptq__nn_modules": {}, "auto_gptq__nn_modules__qlinear": {}}
            kind = part_of("auto_gptq.nn_modules.qlinear.qlinear_cuda", **packages).QuantLinear
            return kind(bits, group, columns, rows, bias=False)
        kind = gptqmodel("nn_modules.qlinear.torch").TorchLinear
        return kind(bits, group, symmetric, act_order, columns, rows)

    def quantise(weight):
        weight, top = weight.float(), 2**bits - 1
        width = weight.shape[1] if group < 0 else group
        order = weight.norm(dim=0).argsort(descending=True) if act_order else torch.arange(weight.shape[1])
        of_column = order.argsort() // width
        groups = weight[:, order].unflatten(1, (-1, width))
        least, greatest = groups.amin(2).clamp(max=0), groups.amax(2).clamp(min=0)
        span = 2 * groups.abs().amax(2) if symmetric else greatest - least
        scales = (span.clamp(min=1e-4) / top).half().float()
        zeros = torch.full_like(scales, (top + 1) / 2) if symmetric else (-least / scales).round()
        scale, zero = scales[:, of_column], zeros[:, of_column]
        rounded = (((weight / scale).round() + zero).clamp(0, top) - zero) * scale
        module = module_for(*weight.shape)
        pack = module.pack if library == "auto_gptq" else module.pack_original
        pack(linear_of(rounded), scales, zeros, of_column.int())
        if library == "gptqmodel" and version == "gptq":
            settings = types.SimpleNamespace(bits=bits, pack_dtype=torch.int32)
            gptqmodel("utils.model").convert_gptq_v2_to_v1_format_module(module, settings)
        stored = {name: getattr(module, name).contiguous() for name in ("qweight", "qzeros", "g_idx")}
        return stored | {"scales": module.scales.half()}

    def decode(stored):
        module = module_for(stored["scales"].shape[1], len(stored["g_idx"]))
        for name, x in stored.items():
            setattr(module, name, x.float() if name == "scales" else x.clone())
        if library == "auto_gptq":
            return module(torch.eye(len(stored["g_idx"]))).T
        if version == "gptq":
            gptqmodel("utils.model").convert_gptq_v1_to_v2_format_module(module, bits, torch.int32)
        return gptqmodel("nn_modules.qlinear").PackableQuantLinear.dequantize_weight(module).T

    settings = {"quant_method": "gptq", "bits": bits, "group_size": group, "checkpoint_format": version}
    settings |= {"desc_act": act_order, "sym": symmetric}
    # AutoGPTQ cannot store a zero point of 0, and its readers differ on the field that would stand for it.
    codes = ("qweight", "qzeros") if library == "gptqmodel" else ("qweight",)
    return Format(library, {"quantization_config": settings}, quantise, decode, codes)


integers = functools.partial(compressed, type="int")
floats = functools.partial(compressed, type="float")
BY_TOKEN = {"num_bits": 8, "strategy": "token", "dynamic": True}
MX = {"strategy": "group", "group_size": 32, "scale_dtype": "torch.uint8"}

FORMATS = {
    **{f"mlx-{bits}bit": mlx("affine", bits, 64) for bits in (2, 3, 4, 5, 6, 8)},
    "mlx-4bit-f16": mlx("affine", 4, 32, torch.float16),
    "mlx-mxfp4": mlx("mxfp4", 4, 32),
    "mlx-mxfp8": mlx("mxfp8", 8, 32),
    "mlx-nvfp4": mlx("nvfp4", 4, 16),
    "mlx-nvfp4-global": mlx("nvfp4", 4, 16, global_scale=True),
    "fp8-tensor": transformers_fp8(None),
    "fp8-block": transformers_fp8([64, 64]),
    "fp8-block-ue8m0": transformers_fp8([64, 64], "ue8m0"),
    "ct-w4a16": integers("pack-quantized", num_bits=4, strategy="group", group_size=64),
    "ct-w4a16-asym": integers("pack-quantized", num_bits=4, strategy="group", group_size=32, symmetric=False),
    "ct-w3a16-asym": integers("pack-quantized", num_bits=3, strategy="group", group_size=64, symmetric=False),
    "ct-w8a16-asym": integers("pack-quantized", num_bits=8, strategy="channel", symmetric=False),
    "ct-w8a8": integers("int-quantized", BY_TOKEN | {"type": "int"}, num_bits=8, strategy="channel"),
    "ct-int8-asym": integers("int-quantized", num_bits=8, strategy="tensor", symmetric=False),
    "ct-fp8-tensor": floats("float-quantized", num_bits=8, strategy="tensor"),
    "ct-fp8-dynamic": floats("float-quantized", BY_TOKEN | {"type": "float"}, num_bits=8, strategy="channel"),
    "ct-fp8-block": floats("float-quantized", num_bits=8, strategy="block", block_structure=[128, 128]),
    "ct-mxfp8": floats("mxfp8-quantized", num_bits=8, **MX),
    "ct-mxfp4": floats("mxfp4-pack-quantized", num_bits=4, **MX),
    "ct-nvfp4": floats(
        "nvfp4-pack-quantized",
        num_bits=4,
        strategy="tensor_group",
        group_size=16,
        scale_dtype="torch.float8_e4m3fn",
    ),
    "modelopt-fp8": modelopt("FP8"),
    "modelopt-fp8-channel": modelopt("FP8_PER_CHANNEL_PER_TOKEN"),
    "modelopt-fp8-block": modelopt("FP8_PB_WO", 128),
    "modelopt-mxfp8": modelopt("MXFP8", 32),
    "modelopt-mxfp4": modelopt("MXFP4", 32),
    "modelopt-nvfp4": modelopt("NVFP4", 16),
    "awq": awq(64),
    **{f"gptq-{bits}bit": gptq(bits, 64) for bits in (2, 3, 4, 8)},
    **{f"gptq-{bits}bit-act-order": gptq(bits, 32, True, version="gptq_v2") for bits in (2, 3, 4, 8)},
    "gptq-whole-rows": gptq(4, -1, symmetric=True),
    **{f"autogptq-{bits}bit": gptq(bits, 64, True, True, library="auto_gptq") for bits in (2, 3, 4, 8)},
}


def write_folder(folder, config, tensors):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config, indent=2))
    save_file({name: x.contiguous() for name, x in tensors.items()}, folder / "model.safetensors")
    return folder


def quantise_folder(form, source, folder, chosen=lambda name: True):
    """Returns each quantised module's stored tensors. Routers and matrices of odd sizes stay as they are."""
    tensors, modules = load_file(source / "model.safetensors"), {}
    for name, weight in list(tensors.items()):
        is_whole = weight.dim() == 2 and weight.shape[0] % 32 == 0 and weight.shape[1] % 64 == 0
        if ".layers." in name and name.endswith(".weight") and is_whole and chosen(name):
            path = name.removesuffix(".weight")
            modules[path] = form.quantise(tensors.pop(name))
            tensors |= {f"{path}.{suffix}": x for suffix, x in modules[path].items()}
    config = json.loads((source / "config.json").read_text()) | copy.deepcopy(form.settings)
    if form.library == "compressed_tensors":
        config["quantization_config"]["config_groups"]["group_0"]["targets"] = list(modules)
    write_folder(folder, config, tensors)
    for file in source.glob("tokenizer*"):
        shutil.copy(file, folder)
    return modules


if __name__ == "__main__":
    if len(sys.argv) != 4 or sys.argv[1] not in FORMATS:
        sys.exit(f"{__doc__}\nThe formats: {' '.join(FORMATS)}")
    quantise_folder(FORMATS[sys.argv[1]], Path(sys.argv[2]), Path(sys.argv[3]))
