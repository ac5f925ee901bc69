"""Quantisers of one matrix, and checkpoints that hold the result.

ggml's and MLX's are their makers' own. GPTQ and clipping are plain versions of what the papers describe.
A Hessian is the mean of x xᵀ over the inputs x of calibration. llama.cpp's importance matrix is its diagonal.
"""

import ctypes
import functools
import json
import struct

import numpy as np
from support import FIXTURES

LIBRARY = FIXTURES.parent / ".cache/llama-newest/lib/libggml-base.so"
GGML_TYPES = {
    "q8_0": 8, "q6_k": 14, "q5_k": 13, "q5_1": 7, "q5_0": 6, "q4_k": 12, "q4_1": 3, "q4_0": 2,
    "iq4_xs": 23, "iq4_nl": 20, "f8_e4m3": 43, "mxfp4": 39, "nvfp4": 40, "q3_k": 11, "iq3_s": 21,
    "iq3_xxs": 18, "q2_k": 10, "iq2_s": 22, "iq2_xs": 17, "iq2_xxs": 16, "iq1_m": 29, "iq1_s": 19,
    "q2_0": 42, "tq2_0": 35, "tq1_0": 34, "q1_0": 41,
}  # fmt: skip
LATTICES = {kind for kind in GGML_TYPES if kind.startswith(("iq1", "iq2", "iq3"))}
NEED_IMPORTANCE = {"iq2_xs", "iq2_xxs", "iq1_s"}
IGNORE_IMPORTANCE = {"q8_0", "f8_e4m3", "mxfp4", "nvfp4", "q2_0", "tq2_0", "tq1_0", "q1_0"}
DOWN = "model.layers.0.mlp.down_proj"


@functools.cache
def ggml_library():
    library = ctypes.CDLL(str(LIBRARY))
    pointer, count = ctypes.c_void_p, ctypes.c_int64
    library.ggml_quantize_chunk.argtypes = [ctypes.c_int, pointer, pointer, count, count, count, pointer]
    library.ggml_row_size.argtypes = [ctypes.c_int, count]
    return library


def ggml(matrix, kind, importance=None):
    """The bytes of each row."""
    library, (rows, columns), number = ggml_library(), matrix.shape, GGML_TYPES[kind]
    matrix = np.ascontiguousarray(matrix, np.float32)
    blocks = np.zeros((rows, library.ggml_row_size(number, columns)), np.uint8)
    weights = None if importance is None else importance.ctypes.data
    library.ggml_quantize_chunk(number, matrix.ctypes.data, blocks.ctypes.data, 0, rows, columns, weights)
    return blocks


def write_gguf(path, shape, data, kind=None):
    """A llama of one layer, whose MLP ends in this matrix. gguf-py lacks the newest types."""
    rows, columns = shape

    def text(string):
        return struct.pack("<Q", len(string)) + string.encode()

    sizes = {"block_count": 1, "embedding_length": rows, "feed_forward_length": columns}
    sizes |= {"attention.head_count": 1, "attention.key_length": 2}
    keys = [text("general.architecture") + struct.pack("<I", 8) + text("llama")]
    keys += [text(f"llama.{key}") + struct.pack("<II", 4, size) for key, size in sizes.items()]
    keys += [text("llama.attention.layer_norm_rms_epsilon") + struct.pack("<If", 6, 1e-5)]
    shapes = {f"blk.0.attn_{x}": (2, rows) for x in "qkv"} | {"blk.0.attn_output": (rows, 2)}
    shapes |= dict.fromkeys(["blk.0.attn_norm", "blk.0.ffn_norm", "output_norm"], (rows,))
    shapes |= {"token_embd": (2, rows), "blk.0.ffn_gate": (columns, rows), "blk.0.ffn_up": (columns, rows)}
    tensors = [(name, own, 1, np.ones(own, np.float16)) for name, own in shapes.items()]
    tensors += [
        ("blk.0.ffn_down", shape, GGML_TYPES[kind], data)
        if kind
        else ("blk.0.ffn_down", shape, 0, data.astype(np.float32))
    ]
    head, body = b"GGUF" + struct.pack("<IQQ", 3, len(tensors), len(keys)) + b"".join(keys), b""
    for name, own, number, array in tensors:
        head += text(f"{name}.weight") + struct.pack(
            f"<I{len(own)}QIQ", len(own), *own[::-1], number, len(body)
        )
        body += array.tobytes() + bytes(-array.nbytes % 32)
    path.write_bytes(head + bytes(-len(head) % 32) + body)
    return path


def write_folder(folder, config, tensors):
    """uint16 stands for bf16."""
    types = {"f4": "F32", "f2": "F16", "u2": "BF16", "i4": "I32", "u4": "U32", "u1": "U8", "i1": "I8"}
    header, end = {}, 0
    for name, array in tensors.items():
        offsets = [end, end := end + array.nbytes]
        header[name] = {"dtype": types[array.dtype.str[1:]], "shape": array.shape, "data_offsets": offsets}
    head = json.dumps(header).encode()
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "model.safetensors").write_bytes(
        b"".join([struct.pack("<Q", len(head)), head, *(array.tobytes() for array in tensors.values())])
    )
    return folder


def read_folder(folder):
    """Its config, and its tensors as float32."""
    data = (folder / "model.safetensors").read_bytes()
    size = int.from_bytes(data[:8], "little")
    tensors = {}
    for name, entry in json.loads(data[8 : 8 + size]).items():
        if name != "__metadata__":
            raw = memoryview(data)[8 + size :][slice(*entry["data_offsets"])]
            bits = np.frombuffer(raw, {"F32": np.uint32, "BF16": np.uint16}[entry["dtype"]]).astype(np.uint32)
            tensors[name] = (bits << 16 * (entry["dtype"] == "BF16")).view(np.float32).reshape(entry["shape"])
    return json.loads((folder / "config.json").read_text()), tensors


def write_llama(folder, shape, parts, settings=None):
    """The same model as `write_gguf`'s. `parts` are the matrix's tensors, by the last word of their names."""
    rows, columns = shape
    config = {"model_type": "llama", "hidden_size": rows, "intermediate_size": columns, "vocab_size": 2}
    config |= {"num_hidden_layers": 1, "num_attention_heads": 1, "head_dim": 2, "tie_word_embeddings": True}
    shapes = {f"self_attn.{x}_proj": (2, rows) for x in "qkv"} | {"self_attn.o_proj": (rows, 2)}
    shapes |= dict.fromkeys(["input_layernorm", "post_attention_layernorm"], (rows,))
    shapes |= dict.fromkeys(["mlp.gate_proj", "mlp.up_proj"], (columns, rows))
    shapes = {f"layers.0.{name}": own for name, own in shapes.items()} | {
        "embed_tokens": (2, rows),
        "norm": (rows,),
    }
    tensors = {f"model.{name}.weight": np.ones(own, np.float16) for name, own in shapes.items()}
    tensors |= {f"{DOWN}.{name}": array for name, array in parts.items()}
    return write_folder(folder, config | {"rms_norm_eps": 1e-5} | (settings or {}), tensors)


def to_bf16(values):
    """Rounded, and still as float32."""
    bits = np.ascontiguousarray(values, np.float32).view(np.uint32)
    return ((bits + 0x7FFF + (bits >> 16 & 1)) & 0xFFFF0000).view(np.float32)


def packed(fields, bits):
    """Along the last axis, into words of 32 bits."""
    each = fields.astype(np.uint8)[..., None] >> np.arange(bits, dtype=np.uint8) & 1
    flat = np.ascontiguousarray(each.reshape(*fields.shape[:-1], -1))
    return np.packbits(flat, axis=-1, bitorder="little").view(np.int32)


def gptq_parts(levels, scales, zero_points, groups, bits):
    """The tensors of gptq_v2. `scales` and `zero_points` are [rows, groups]."""
    return {
        "qweight": np.ascontiguousarray(packed(levels, bits).T),
        "qzeros": packed(zero_points.T, bits),
        "scales": np.ascontiguousarray(scales.T, np.float16),
        "g_idx": groups.astype(np.int32),
    }


def gptq_settings(bits, group, act_order=False, form="gptq_v2"):
    own = {"quant_method": "gptq", "checkpoint_format": form, "bits": bits, "group_size": group or -1}
    return {"quantization_config": own | {"desc_act": act_order}}


def grid_of(values, bits, symmetric=False):
    """A scale and a zero point for each run along the last axis."""
    top = 2**bits - 1
    low, high = np.minimum(values.min(-1), 0), np.maximum(values.max(-1), 0)
    span = 2 * np.maximum(high, -low) if symmetric else high - low
    scale = np.maximum(span / top, 1e-7).astype(np.float16).astype(np.float32)
    return scale, np.full_like(scale, 2 ** (bits - 1)) if symmetric else np.clip(
        np.round(-low / scale), 0, top
    )


def rounded(matrix, bits, group, importance=None):
    """To the nearest level. With `importance`, each group's range is cut by up to half, as AWQ does."""
    runs = matrix.reshape(len(matrix), -1, group or matrix.shape[1])
    tries = []
    for shrink in np.linspace(1, 0.5, 1 if importance is None else 6):
        limit = np.float32(shrink) * abs(runs).max(-1, keepdims=True)
        clipped = np.clip(runs, -limit, limit)
        scale, zero = (each[..., None] for each in grid_of(clipped, bits))
        levels = np.clip(np.round(clipped / scale) + zero, 0, 2**bits - 1)
        weights = 1 if importance is None else importance.reshape(runs.shape[1:])
        tries.append(
            (levels, scale, zero, (weights * ((levels - zero) * scale - runs) ** 2).sum(-1, keepdims=True))
        )
    *all_parts, losses = (np.stack(each) for each in zip(*tries, strict=True))
    levels, scale, zero = (np.take_along_axis(each, losses.argmin(0)[None], 0)[0] for each in all_parts)
    groups = np.arange(matrix.shape[1]) // runs.shape[2]
    return gptq_parts(levels.reshape(matrix.shape), scale[..., 0], zero[..., 0], groups, bits)


def gptq_plan(hessian, act_order):
    """The order of the columns, and the share of each one's error that each later one takes over."""
    order = np.argsort(-np.diag(hessian)) if act_order else np.arange(len(hessian))
    damped = hessian[np.ix_(order, order)] + 0.01 * np.diag(hessian).mean() * np.eye(len(hessian))
    upper = np.linalg.cholesky(np.linalg.inv(damped)).T
    return order, (upper / np.diag(upper)[:, None]).astype(np.float32)


def gptq(matrix, plan, bits, group, symmetric):
    order, shares = plan
    left = np.ascontiguousarray(matrix[:, order].T)  # [columns, rows]
    levels, grids, size = np.zeros_like(left), [], group or len(left)
    for first in range(0, len(left), 32):
        if first % size == 0:
            grids.append(grid_of(left[first : first + size].T, bits, symmetric))
        (scale, zero), end = grids[-1], first + 32
        for i in range(first, end):
            levels[i] = np.clip(np.round(left[i] / scale) + zero, 0, 2**bits - 1)
            left[i] -= (levels[i] - zero) * scale  # from here on, its error
            left[i + 1 : end] -= shares[i, i + 1 : end, None] * left[i]
        left[end:] -= shares[first:end, end:].T @ left[first:end]
    back = np.argsort(order)
    scales, zeros = (np.stack(each, 1) for each in zip(*grids, strict=True))
    return gptq_parts(levels[back].T, scales, zeros, back // size, bits)


def mlx(matrix, mode, bits, group):
    """The parts and the settings. MLX quantises in the model's type, which is bf16 here."""
    import mlx.core as mx

    arrays = mx.quantize(mx.array(matrix).astype(mx.bfloat16), group_size=group, bits=bits, mode=mode)
    parts = [np.array(each.view(mx.uint16) if each.dtype == mx.bfloat16 else each) for each in arrays]
    settings = {"quantization": {"mode": mode, "bits": bits, "group_size": group}}
    return dict(zip(["weight", "scales", "biases"], parts, strict=False)), settings


class Quantiser:
    """By a name such as q4_k, q4_k+ (with importance), gptq-4-128-act, clip-4-128, or mlx-affine-4-64."""

    def __init__(self, name, matrix, hessian, folder):
        self.name, self.matrix, self.folder = name, matrix, folder
        self.importance = np.diag(hessian).astype(np.float32)
        self.kind, *self.words = name.rstrip("+").split("-")
        if self.kind == "gptq":
            self.plan = gptq_plan(hessian, "act" in self.words)
        self.source = write_gguf(folder / "a.gguf", matrix.shape, matrix)
        self.blocks = None

    def write(self, matrix):
        """The checkpoint that it makes of `matrix`, which is its own or a changed copy."""
        if self.kind in GGML_TYPES:
            importance = self.importance if self.name.endswith("+") else None
            if self.blocks is None:
                self.blocks = ggml(self.matrix, self.kind, importance)
            blocks, changed = self.blocks.copy(), (matrix != self.matrix).any(1)
            blocks[changed] = ggml(matrix[changed], self.kind, importance)
            return write_gguf(self.folder / "b.gguf", matrix.shape, blocks, self.kind)
        if self.kind == "mlx":
            parts, settings = mlx(matrix, self.words[0], *map(int, self.words[1:]))
        else:
            bits, group = map(int, self.words[:2])
            settings = gptq_settings(bits, group, "act" in self.words)
            if self.kind == "gptq":
                parts = gptq(matrix, self.plan, bits, group, "sym" in self.words)
            else:
                parts = rounded(matrix, bits, group, self.importance if self.kind == "clip" else None)
        return write_llama(self.folder / "b", matrix.shape, parts, settings)

    def content(self):
        """Of the file that it last wrote."""
        return (self.folder / ("b.gguf" if self.kind in GGML_TYPES else "b/model.safetensors")).read_bytes()


def fold(tensors, maker, readers, scales, offset=0, columns=None):
    """Divides a norm, or a matrix's rows, by `scales`, and multiplies the readers' columns by them."""
    for name, own in ((f"{maker}.weight", offset), (f"{maker}.bias", 0)):
        if name in tensors:
            tensors[name] = to_bf16(((tensors[name] + own).T / scales).T - own)
    for reader in readers:
        tensors[f"{reader}.weight"] = to_bf16(
            tensors[f"{reader}.weight"] * (scales if columns is None else columns)
        )


def write_rounded(folder, config, tensors, bits, group, clip=True):
    """A whole model whose projections are rounded, after clipping as in AWQ. The rest stays in bf16."""
    stored = {}
    for name, array in tensors.items():
        if array.ndim == 2 and "_proj" in name and len(array) % 32 == array.shape[1] % max(group, 32) == 0:
            parts = rounded(array, bits, group, np.ones(array.shape[1]) if clip else None)
            stored |= {name.removesuffix("weight") + part: each for part, each in parts.items()}
        else:
            narrow = (array.view(np.uint32) >> 16).astype(np.uint16)
            stored[name] = narrow if (to_bf16(array) == array).all() else array
    return write_folder(folder, config | gptq_settings(bits, group), stored)


PARTS = ("block", "row", "column")
DAMAGE = ("zeroed", "random", "shifted", "negated", "another's", "doubled", "halved")


def ruined(matrix, part, damage, random):
    """A copy in which one part, anywhere, is damaged. A block is 32 neighbours in a row."""
    copy = matrix.copy()
    lines = copy.T if part == "column" else copy
    at = random.integers(len(lines))
    first = 32 * random.integers(lines.shape[1] // 32)
    span = slice(first, first + 32) if part == "block" else slice(None)
    values = lines[at, span]
    lines[at, span] = {
        "zeroed": 0,
        "random": random.normal(0, np.sqrt(np.mean(values**2)), len(values)),
        "shifted": np.roll(values, 1),
        "negated": -values,
        "another's": lines[at - 1, span],
        "doubled": 2 * values,
        "halved": values / 2,
    }[damage]
    return copy
