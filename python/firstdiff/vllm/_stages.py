"""Catches the stages of a forward pass in vLLM's modules. Each has the rows of the whole packed batch."""

import contextlib
import enum
import functools
import importlib
from collections.abc import Callable, Iterator
from typing import Any

import torch

from .._adapter import call_engine
from .._taps.parts import child
from .._taps.watch import Arrange, Watch, observed, replaced

# vLLM's code for these types has been run beside the reference, so its modules are known to mean what their
# names say. Any other type shows only its residual stream and its logits.
_CHECKED = """
    gemma2 gemma3_text glm4 granite granitemoe granitemoehybrid lfm2 llama mistral mixtral qwen2 qwen3
    qwen3_5_moe_text qwen3_5_text qwen3_moe qwen3_next
"""
_BEFORE_MIXER = ("input_layernorm", "operator_norm")
_BEFORE_MLP = ("pre_feedforward_layernorm", "ffn_norm", "post_attention_layernorm")
_FINAL = ("norm", "embedding_norm", "final_layernorm", "norm_f")
_MAMBA = "vllm.model_executor.layers.mamba."


class Mixer(enum.Enum):
    """A module is of the first kind that has the name of one of its attributes."""

    ATTENTION = "qkv_proj"
    DELTA_NET = "in_proj_qkvz"
    MAMBA2 = "tped_conv_size"
    SHORT_CONV = "L_cache"


def kind_of(module: Any) -> Mixer | None:
    return next((kind for kind in Mixer if hasattr(module, kind.value)), None)


def shows_stages(model_type: str) -> bool:
    return model_type in _CHECKED.split()


def decoder_of(model: Any) -> Any:
    """The module that holds a text model's layers, or None."""
    text = getattr(model, "language_model", model)
    return next((x for x in text.modules() if isinstance(child(x, "layers"), torch.nn.ModuleList)), None)


def _is_of_transformers(decoder: Any) -> bool:
    """vLLM runs some types by transformers' code, with its own attention, projections and norms put in."""
    return any(kind.__name__ == "PreTrainedModel" for kind in type(decoder).__mro__)


class _Watch(Watch):
    """Its `source` is the decoder."""

    def _begin(self, *_: Any) -> None:
        """It serves a single pass, so there is nothing to forget."""

    def parts(self, module: Any, **widths: int) -> None:
        """The module is a joined projection, whose result is these stages side by side."""

        def send(result: Any, *_: Any) -> None:
            for stage, part in zip(widths, result[0].split(list(widths.values()), dim=-1), strict=True):
                self.send(stage, part)

        self.after(module, send)

    def stream(self, norm: Any, send: Callable[[Any], None]) -> None:
        """Observes the residual stream where a norm reads it.

        Most layers leave their last sum undone, and return its two terms. The next norm takes both, and
        returns their sum beside its own result. So the sum that is shown is the one that vLLM made.
        """
        self.before(norm, lambda x, *residual: None if residual else send(x))
        self.after(norm, lambda result, *_: send(result[1]) if isinstance(result, tuple) else None)


def _tap_convolution(watch: _Watch, mixer: Any, source: str, input_stage: str | None = None) -> None:
    """The convolution is two functions of the Python module `source`: one for decode, and one for prefill.

    The batch has its decode rows first. If a fused kernel takes the place of either, nothing is sent.
    """
    owner = importlib.import_module(_MAMBA + source)
    seen: dict[bool, tuple[Any, Any]] = {}  # the input and the result, by whether they are of prefill

    def wrap(is_prefill: bool, function: Callable[..., Any]) -> Callable[..., Any]:
        def call(*args: Any, **kwargs: Any) -> Any:
            given = (args[0] if args else kwargs["x"]).clone()
            result = call_engine(function, *args, **kwargs)
            seen[is_prefill] = (given.T, result.T.clone()) if is_prefill else (given, result.clone())
            return result

        return call

    def send(_result: Any, x: Any, *_: Any) -> None:
        phases = [seen[is_prefill] for is_prefill in sorted(seen)]
        if sum(len(result) for _, result in phases) == len(x):
            for stage, rows in zip((input_stage, "conv"), zip(*phases, strict=True), strict=True):
                if stage:
                    watch.send(stage, torch.cat(rows))

    for name in [name for name in vars(owner) if name.lstrip("_").startswith("causal_conv1d_")]:
        wrapper = functools.partial(wrap, "update" not in name)
        watch.during(mixer, functools.partial(replaced, owner, name, wrapper))
    watch.after(mixer, send)


def _tap_attention(watch: _Watch, mixer: Any, on_cpu: bool) -> None:
    def rotated(q: Any, k: Any, *_: Any) -> None:
        watch.send("q_rope", q)
        watch.send("k_rope", k)

    def normed(stage: str, result: Any, x: Any, *_: Any) -> None:
        has_heads_first = x.dim() == 4 and x.stride(1) < x.stride(2)
        watch.send(stage, result.transpose(1, 2) if has_heads_first else result)

    q, k, v = mixer.qkv_proj.output_sizes
    watch.parts(mixer.qkv_proj, q_proj=q, k_proj=k, v_proj=v)
    watch.after(child(mixer, "q_norm", "q_layernorm"), functools.partial(normed, "q_norm"))
    watch.after(child(mixer, "k_norm", "k_layernorm"), functools.partial(normed, "k_norm"))
    rotates = child(watch.source if _is_of_transformers(watch.source) else mixer, "rotary_emb") is not None
    # transformers' models call this method directly, which hooks would miss.
    watch.call(mixer, mixer.attn, "forward", rotated if rotates else None, watch.sender("attn"))
    if getattr(mixer, "attn_output_gate", False):
        watch.input(mixer.o_proj, "attn_gated")


def _tap_delta_net(watch: _Watch, mixer: Any, on_cpu: bool) -> None:
    if not mixer.gqa_interleaved_layout:
        watch.parts(mixer.in_proj_qkvz, qkv_proj=2 * mixer.key_dim + mixer.value_dim, z_proj=mixer.value_dim)
        watch.parts(mixer.in_proj_ba, b_proj=mixer.num_v_heads, a_proj=mixer.num_v_heads)
    _tap_convolution(watch, mixer, "ops.cpu.gdn_attention" if on_cpu else "gdn.qwen_gdn_linear_attn")
    watch.input(mixer.norm, "scan")
    watch.input(mixer.out_proj, "scan_gated")


def _tap_mamba2(watch: _Watch, mixer: Any, on_cpu: bool) -> None:
    sizes = mixer.tped_intermediate_size, mixer.tped_conv_size, mixer.tped_dt_size
    watch.parts(mixer.in_proj, z_proj=sizes[0], conv_in=sizes[1], dt_proj=sizes[2])
    _tap_convolution(watch, mixer, "mamba_mixer2")
    watch.input(mixer.norm, "scan")
    watch.input(mixer.out_proj, "scan_gated")


def _tap_short_conv(watch: _Watch, mixer: Any, on_cpu: bool) -> None:
    watch.output(mixer.in_proj, "in_proj")
    _tap_convolution(watch, mixer, "ops.cpu.causal_conv1d" if on_cpu else "short_conv", "conv_in")
    watch.input(mixer.out_proj, "conv_gated")


_MIXERS = {
    Mixer.ATTENTION: _tap_attention,
    Mixer.DELTA_NET: _tap_delta_net,
    Mixer.MAMBA2: _tap_mamba2,
    Mixer.SHORT_CONV: _tap_short_conv,
}


def _tap_mlp(watch: _Watch) -> None:
    """Experts run in one fused kernel, and nothing inside their block is shown."""
    layer = watch.layer
    mlp = child(layer, "block_sparse_moe", "mlp", "feed_forward", "shared_mlp")
    joined, down = (
        child(mlp, "gate_up_proj", "w13", "input_linear"),
        child(mlp, "down_proj", "w2", "output_linear"),
    )
    if joined is not None:
        gate, up = joined.output_sizes
        watch.parts(joined, mlp_gate=gate, mlp_up=up)
        watch.input(down, "mlp_act")
        watch.output(down, "mlp_out")


def _tap_inside(watch: _Watch, on_cpu: bool) -> None:
    layer = watch.layer
    watch.stream(child(layer, *_BEFORE_MIXER), watch.sender("input"))
    watch.output(child(layer, *_BEFORE_MIXER), "mixer_norm")
    for mixer in layer.children():
        if kind := kind_of(mixer):
            _MIXERS[kind](watch, mixer, on_cpu)
            watch.output(child(mixer, "o_proj", "out_proj"), "mixer_out")
    if hasattr(layer, "pre_feedforward_layernorm"):
        watch.outputs(
            layer, post_attention_layernorm="mixer_post_norm", post_feedforward_layernorm="mlp_post_norm"
        )
    watch.stream(child(layer, *_BEFORE_MLP), watch.sender("mixer_residual"))
    watch.output(child(layer, *_BEFORE_MLP), "mlp_norm")
    _tap_mlp(watch)


@contextlib.contextmanager
def tapping(model: Any, model_type: str, found: dict[str, Any], *, activations: bool) -> Iterator[None]:
    """Within the block, one pass puts copies of its tensors in `found`. The model is left as it was."""

    def keep(name: str, x: torch.Tensor, arrange: Arrange | None = None) -> None:
        rows = x[0] if has_batch_axis and x.dim() > 2 else x
        found[name] = rows.to("cpu", copy=True)  # vLLM overwrites many of them in place.

    def keep_in_layer(number: int, stage: str, x: torch.Tensor, arrange: Arrange | None = None) -> None:
        keep(f"layers.{number}.{stage}", x)

    def keep_stream(number: int, x: torch.Tensor) -> None:
        """On its way into the layer with this number, or into the final norm."""
        keep(f"layers.{number - 1}.output" if number else "embed", x)

    decoder = decoder_of(model)
    has_batch_axis = _is_of_transformers(decoder)
    on_cpu = next(decoder.parameters()).device.type == "cpu"
    with contextlib.ExitStack() as undo:
        watch_logits = functools.partial(observed, before=None, after=lambda x, *_: keep("logits", x))
        undo.enter_context(replaced(model, "compute_logits", watch_logits))
        for number, layer in enumerate(decoder.layers if activations else ()):
            watch = _Watch(layer, decoder, functools.partial(keep_in_layer, number), undo)
            watch.stream(child(layer, *_BEFORE_MIXER), functools.partial(keep_stream, number))
            if shows_stages(model_type):
                _tap_inside(watch, on_cpu)
        if activations:
            watch = _Watch(decoder, decoder, keep, undo)  # type: ignore[arg-type]
            watch.stream(child(decoder, *_FINAL), functools.partial(keep_stream, len(decoder.layers)))
            watch.output(child(decoder, *_FINAL), "final_norm")
        yield
