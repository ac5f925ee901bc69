"""Bugs in releases of llama.cpp, as conda-forge builds them, and of llama-cpp-python."""

import functools
import shutil
import subprocess
import sys
from pathlib import Path

from case import HERE, Bug, Installed, Release

ROOT = HERE.parents[1]
GITHUB = "https://github.com/ggml-org/llama.cpp"


def _run(*command: str | Path) -> None:
    subprocess.run(command, check=True, cwd=ROOT, stdout=subprocess.DEVNULL)


@functools.cache
def _plugin_for(build: str, releases: Path) -> Path:
    """Installs that llama.cpp, and builds the plugin against it. The plugin lies in its prefix."""
    prefix = releases / f"llama.cpp-b{build}"
    if not (prefix / "installed").exists():
        shutil.rmtree(prefix, ignore_errors=True)
        channel = ["--override-channels", "--channel", "conda-forge"]
        _run(
            "micromamba",
            "create",
            "--yes",
            "--quiet",
            "--prefix",
            prefix,
            *channel,
            f"llama.cpp={build}=cpu*",
        )
        (prefix / "installed").touch()
    folder = ROOT / "build-llama"  # so that ./build keeps the llama.cpp that it was given
    _run("cmake", "--preset=ci", "-B", folder, "-DFIRSTDIFF_CUDA=OFF", f"-DFIRSTDIFF_LLAMA={prefix}")
    _run("cmake", "--build", folder, "--target", "plugin_llama.cpp")
    return Path(shutil.copy(folder / "lib/firstdiff/llama.cpp.so", prefix))


def _install_library(release: Release, folder: Path) -> Installed:
    return Installed(engine=str(_plugin_for(release.version.removeprefix("b"), folder.parent)))


def _install_bindings(release: Release, folder: Path) -> Installed:
    """Only its Python code. The library is a build of the same weeks, which has the same structs."""
    plugin = _plugin_for(release.beside[0].removeprefix("llama.cpp==b"), folder.parent)
    if not folder.exists():
        partial = folder.with_name(folder.name + ".partial")
        shutil.rmtree(partial, ignore_errors=True)
        pip = [sys.executable, "-m", "uv", "pip", "install", "-q", "--python", sys.executable, "--no-deps"]
        wanted = [f"llama-cpp-python=={release.version}", "diskcache"]
        _run(*pip, "--config-settings", "wheel.cmake=false", "--target", partial, *wanted)
        partial.rename(folder)
    environment = {"LLAMA_CPP_LIB_PATH": str(plugin.parent / "lib"), "FIRSTDIFF_LLAMA_PLUGIN": str(plugin)}
    return Installed(path=[folder], environment=environment)


def _write_qwen3_next(_: Path, folder: Path) -> None:
    """No preset has heads as long as a chunk of 64 tokens, without which the broken release aborts."""
    import gguf
    import numpy as np

    hidden, head, experts, inner = 64, 64, 4, 32
    keys, values = head, 2 * head
    shared = {
        "attn_norm.weight": (hidden,),
        "post_attention_norm.weight": (hidden,),
        "ffn_gate_inp.weight": (experts, hidden),
        "ffn_gate_exps.weight": (experts, inner, hidden),
        "ffn_up_exps.weight": (experts, inner, hidden),
        "ffn_down_exps.weight": (experts, hidden, inner),
        "ffn_gate_inp_shexp.weight": (hidden,),
        "ffn_gate_shexp.weight": (inner, hidden),
        "ffn_up_shexp.weight": (inner, hidden),
        "ffn_down_shexp.weight": (hidden, inner),
    }
    delta_net = {
        "attn_qkv.weight": (2 * keys + values, hidden),
        "attn_gate.weight": (values, hidden),
        "ssm_ba.weight": (4, hidden),
        "ssm_conv1d.weight": (2 * keys + values, 4),
        "ssm_dt.bias": (2,),
        "ssm_a": (2,),
        "ssm_norm.weight": (head,),
        "ssm_out.weight": (hidden, values),
    }
    attention = {
        "attn_q.weight": (4 * head, hidden),
        "attn_k.weight": (head, hidden),
        "attn_v.weight": (head, hidden),
        "attn_q_norm.weight": (head,),
        "attn_k_norm.weight": (head,),
        "attn_output.weight": (hidden, 2 * head),
    }
    shapes = {
        "token_embd.weight": (256, hidden),
        "output_norm.weight": (hidden,),
        "output.weight": (256, hidden),
    }
    # Older releases have attention in every fourth layer, whatever the file says.
    for layer, mixer in enumerate([delta_net, delta_net, delta_net, attention]):
        shapes |= {f"blk.{layer}.{name}": shape for name, shape in (mixer | shared).items()}

    folder.mkdir()
    writer = gguf.GGUFWriter(folder / "model.gguf", "qwen3next")
    writer.add_tokenizer_model("none")
    writer.add_layer_norm_rms_eps(1e-6)
    writer.add_rope_freq_base(10000.0)
    for key, value in {
        "block_count": 4,
        "context_length": 4096,
        "embedding_length": hidden,
        "feed_forward_length": inner,
        "vocab_size": 256,
        "full_attention_interval": 4,
        "attention.head_count": 2,
        "attention.head_count_kv": 1,
        "attention.key_length": head,
        "attention.value_length": head,
        "rope.dimension_count": 16,
        "ssm.conv_kernel": 4,
        "ssm.state_size": head,
        "ssm.group_count": 1,
        "ssm.time_step_rank": 2,
        "ssm.inner_size": values,
        "expert_count": experts,
        "expert_used_count": 2,
        "expert_feed_forward_length": inner,
        "expert_shared_feed_forward_length": inner,
    }.items():
        writer.add_uint32(f"qwen3next.{key}", value)
    random = np.random.default_rng(0)
    for name, shape in shapes.items():
        weights = random.normal(size=shape) / np.sqrt(shape[-1])
        if name.endswith("norm.weight"):
            weights += 1
        if name.endswith("ssm_a"):  # minus the rate of decay
            weights = -0.2 * np.exp(weights)
        writer.add_tensor(name, weights.astype(np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


library = functools.partial(Release, "llama.cpp", install=_install_library)
bindings = functools.partial(Release, "llama-cpp-python", install=_install_bindings)

BUGS = [
    Bug(
        name="mamba2-groups-in-turn",
        summary="Mamba-2's heads take the groups of B and C in turn",
        report=f"{GITHUB}/pull/15625",
        broken=library("b6191"),
        mended=library("b8646"),
        engine="llama.cpp",
        model="tiny:granitemoehybrid:gguf",
        step=0,
        layer=0,
        stages=("scan", "recurrent_state"),
        causes=("head_mapping",),
    ),
    Bug(
        name="qwen3-next-decay-axis",
        summary="A chunk of Qwen3-Next applies each token's decay along the keys' channels",
        report=f"{GITHUB}/pull/19324",
        broken=library("b7880"),
        mended=library("b8646"),
        engine="llama.cpp",
        model="tiny:qwen3_next",
        convert=_write_qwen3_next,
        step=0,
        layer=0,
        stages=("recurrent_state",),
        causes=("layout",),
    ),
    Bug(
        name="hybrid-prefix-not-dropped",
        summary="`generate` reuses a prefix though a hybrid's memory declines to drop the rest",
        report="https://github.com/abetlen/llama-cpp-python/pull/2133",
        broken=bindings("0.3.16", ("llama.cpp==b6191",)),
        mended=bindings("0.3.20", ("llama.cpp==b8646",)),
        engine="llama-cpp-python",
        model="tiny:lfm2:gguf",
        scenario="generate-shorter-prompt",
        step=1,
        layer=0,
        stages=("conv_state",),
        causes=("state_stale", "state_not_written"),
    ),
]
