"""A model of transformers as a source: its weights as they are stored, and its cache as states."""

import collections
import contextlib
import copy
import dataclasses
import functools
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers
from safetensors import safe_open
from torch.utils._python_dispatch import _disable_current_modes

from .. import _native
from .._errors import InputError, describe
from .._taps.layers import tap_activations
from .._taps.parts import Part, all_parts, decoder_of, parts_of
from .._taps.watch import Arrange
from .._transformers_model import (
    Cached,
    cache_argument,
    cached_by,
    has_common_names,
    holds,
    load_pretrained,
    position_arguments,
    quantisation_of,
    quietly,
    read_config,
    require_release,
    states_of,
)
from .anatomy import RESERVED
from .quantised import Rows, read_folder
from .recorder import Unsupported, Value
from .source import Caller, ExactLiterals, InFloat64
from .stages import Stages

_WHO = "the transformers reference"
_TYPES = {"BF16": torch.bfloat16, "F16": torch.float16, "F32": torch.float32, "F64": torch.float64}


class _Unkept(NamedTuple):
    name: str
    source: str
    heads: int
    reach: int
    after: str  # the tensor of its layer that it follows


def _unkept_caches(model: Any) -> Iterator[_Unkept]:
    """The caches that transformers does without, and that another engine may have.

    They are latent attention's expanded keys and values, and a layer's copy of those that it borrows.
    """
    lenders: dict[str, tuple[str, int]] = {}  # the last of each kind of layer, and its heads
    for index, layer in enumerate(decoder_of(model).layers):
        parts, own = parts_of(layer), f"layers.{index}."
        if latent := parts.get(Part.LATENT_ATTENTION):
            for cache, source in (("k_cache", "k_rope"), ("v_cache", "v_proj")):
                yield _Unkept(own + cache, own + source, latent.num_heads, 0, own + source)
        elif (attention := parts.get(Part.ATTENTION)) and hasattr(attention, "is_kv_shared_layer"):
            if not attention.is_kv_shared_layer:
                lenders[attention.layer_type] = own, attention.k_proj.out_features // attention.head_dim
                continue
            lender, heads = lenders[attention.layer_type]
            for cache, source in (("k_cache", "k_rope"), ("v_cache", "v_norm")):
                yield _Unkept(
                    own + cache, lender + source, heads, attention.sliding_window or 0, own + "q_rope"
                )


@contextlib.contextmanager
def _writable_frequencies(twin: Any) -> Iterator[None]:
    """LongRoPE writes each pass's frequencies into a buffer. It is given a copy, for this pass alone."""
    with contextlib.ExitStack() as undo:
        for module in twin.modules():
            if "longrope" in str(getattr(module, "rope_type", "")):
                undo.callback(module._buffers.update, dict(module._buffers))
                for name, x in module._buffers.items():
                    module._buffers[name] = Value.of(dataclasses.replace(x.known, is_copy=True), x.dtype)
        yield


class Pretrained(Caller):
    def __init__(self) -> None:
        self.has_cache = True

    def adapt(self, twin: Any) -> None:
        # batched_mm picks each token's matrices by number, so the graph is the same whichever they are.
        for config in {
            id(each.config): each.config for each in twin.modules() if hasattr(each, "config")
        }.values():
            config._attn_implementation_internal, config._experts_implementation_internal = (
                "eager",
                "batched_mm",
            )

    def taken_names(self, twin: Any) -> Sequence[str]:
        return _native.common_stages() if has_common_names(twin) else ()

    def conventions(self, twin: Any) -> list[str]:
        return ["mamba-norm-whole"] if has_common_names(twin) and Part.MAMBA2 in all_parts(twin) else []

    def layers_in(self, cache: Any, twin: Any) -> list[int]:
        return [state.layer for state in states_of(cache, twin)]

    def tapping(self, twin: Any, stages: Stages) -> contextlib.AbstractContextManager[None]:
        if not has_common_names(twin):
            return contextlib.nullcontext()
        unkept = list(_unkept_caches(twin)) if self.has_cache else []

        def send(name: str, *tensors: Any, arrange: Arrange | None = None) -> None:
            if arrange:
                stages.tap_arranged(name, tensors, arrange)
            elif name.rpartition(".")[2] not in RESERVED:
                stages.tap(name, *tensors)
            for cache in (each for each in unkept if each.after == name):
                stages.cache_of(cache.name, cache.source, cache.heads, cache.reach)

        return tap_activations(twin, send)

    def call_plainly(self, model: Any, tokens: torch.Tensor) -> Any:
        with quietly():
            return model(input_ids=tokens, use_cache=False)

    def call(self, twin: Any, tokens: torch.Tensor, stages: Stages, cache: Any) -> tuple[Any, Any]:
        if not self.has_cache:
            with _writable_frequencies(twin):
                return self.call_plainly(twin, tokens), None
        if cache is None:
            cache = transformers.DynamicCache(config=twin.config)
        inputs = {cache_argument(twin): cache, **position_arguments(twin, stages.recorder.position, tokens)}
        with quietly(), _writable_frequencies(twin), _traced_cache(cache, twin, stages):
            output = twin(input_ids=tokens, use_cache=True, **inputs)
        if not holds(output, cache):
            raise Unsupported("it does not keep its states in the cache that it is given")
        return output, cache


def _update(
    layer: Any,
    index: int,
    cached: Sequence[Cached],
    stages: Stages,
    keys: Any,
    values: Any,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """Runs the layer's own update on the judge's rows, both those that it has and the new ones."""
    recorder, given = stages.recorder, {"keys": keys, "values": values}
    with _disable_current_modes():
        for each in cached:
            x = given[each.attribute]
            if x.dim() != 4 or x.numel() == 0:
                continue
            reach = getattr(layer, "sliding_window", 0)
            rows = stages.extend(f"layers.{index}.{each.stage}", each.view(recorder.addresses(x)), reach)
            every = (rows if each.order is None else rows[..., each.order.argsort()]).transpose(0, 1)[None]
            given[each.attribute] = recorder.wrap(every[:, :, recorder.position :], x.dtype)
            if recorder.position > 0:
                first = recorder.position - getattr(layer, each.attribute).shape[-2]
                setattr(layer, each.attribute, recorder.wrap(every[:, :, first : recorder.position], x.dtype))
    return type(layer).update(layer, *given.values(), *args, **kwargs)


@contextlib.contextmanager
def _traced_cache(cache: Any, twin: Any, stages: Stages) -> Iterator[None]:
    recorder = stages.recorder
    with _disable_current_modes():
        for state in states_of(cache, twin):
            if state.kind != "cache":
                addresses = torch.zeros(state.tensor.shape, dtype=torch.float64)
                state.view(addresses).copy_(stages.load(state.name, tuple(state.view(addresses).shape)))
                vars(state.tensor).update(addresses=addresses, recorder=recorder)
    appended = {
        index: layer
        for index, layer in enumerate(cache.layers)
        if isinstance(layer, transformers.DynamicLayer)
    }
    with _disable_current_modes():
        cached = cached_by(twin)
    for index, layer in appended.items():
        layer.update = functools.partial(_update, layer, index, cached(index), stages)
    yield
    for layer in appended.values():
        del layer.update
    with _disable_current_modes():
        for state in states_of(cache, twin):
            if state.kind != "cache":
                stages.store(state.name, state.kind, state.view(recorder.addresses(state.tensor)))


def _widen_buffers(model: Any) -> None:
    """Computes in float64 the buffers that were computed while loading, such as RoPE's frequencies."""
    computed = [
        (path, name, x)
        for path, module in model.named_modules()
        for name in module._non_persistent_buffers_set
        if (x := module._buffers[name]) is not None and x.is_floating_point()
    ]
    memo = {id(x): torch.nn.Parameter(x.to("meta")) for x in model.parameters()}
    twin = copy.deepcopy(model, memo | {id(x): x.to(torch.float64, copy=True) for _, _, x in computed})
    owners = {
        each: owner
        for owner in twin.modules()
        if isinstance(owner, transformers.PreTrainedModel)
        for each in owner.modules()
    }
    # A buffer is filled in along with its own module, or with a model that holds it.
    holders = {twin.get_submodule(path) for path, _, _ in computed}
    for module, owner in owners.items():
        if module in holders or (module is owner and not holders.isdisjoint(owner.modules())):
            with InFloat64(), ExactLiterals(), torch.no_grad(), contextlib.suppress(Exception):
                owner._init_weights(module)  # If it fails, they stay as they are.
    for path, name, narrow in computed:
        wide, step = twin.get_submodule(path)._buffers[name], torch.finfo(narrow.dtype).eps
        if wide.shape == narrow.shape and torch.allclose(
            wide.double(), narrow.double(), rtol=max(step, 1e-4), atol=1e-2 * (narrow.dim() > 1)
        ):
            model.get_submodule(path)._buffers[name] = wide


def _stored_tensors(folder: Path) -> tuple[dict[str, Any], bool]:
    """Also whether transformers must be handed them, since it would misread the files."""
    tensors: dict[str, Any] = {}
    is_unusual = quantisation_of(folder) is not None
    for path in () if is_unusual else sorted(folder.glob("*.safetensors")):
        file = safe_open(path, "pt")
        tensors |= {name: file.get_slice(name) for name in file.keys()}  # noqa: SIM118 (it is no dict)
        is_unusual |= (file.metadata() or {}).get("format") == "mlx"
    if is_unusual or any(
        name.endswith("weight") and x.get_dtype() not in _TYPES for name, x in tensors.items()
    ):
        return read_folder(folder, _WHO), True
    return tensors, False


def _load_as_stored(folder: Path, config: Any, trusted: bool) -> Any:
    """transformers gives all weights one type. The few of a wider one are found again by their values."""
    tensors, are_handed = _stored_tensors(folder)
    load = functools.partial(
        load_pretrained, folder, config, trusted, tensors if are_handed else None, attn_implementation="eager"
    )
    stored = [x for x in tensors.values() if not isinstance(x, Rows) and x.get_dtype() in _TYPES]
    sizes: collections.Counter[str] = collections.Counter()
    for x in stored:
        sizes[x.get_dtype()] += torch.Size(x.get_shape()).numel()
    if not sizes:
        return load(dtype=torch.float32)
    usual = sizes.most_common(1)[0][0]
    model = load(dtype=_TYPES[usual])
    weights = [x for x in model.state_dict(keep_vars=True).values() if not isinstance(x, Rows)]
    for each in stored:
        if each.get_dtype() == usual or torch.equal(
            exact := each[...], exact.to(_TYPES[usual]).to(exact.dtype)
        ):
            continue
        same = [x for x in weights if x.shape == exact.shape and torch.equal(x, exact.to(x.dtype))]
        if len(same) != 1:
            return load(dtype=torch.float64 if "F64" in sizes else torch.float32)
        same[0].data = exact
    return model


def load(folder: Path, trusted: bool) -> Any:
    require_release(_WHO)
    config = read_config(folder, _WHO, trusted)
    try:
        model = _load_as_stored(folder, config, trusted)
        _widen_buffers(model)
    except InputError:
        raise
    except Exception as error:  # A model's code raises whatever it likes.
        raise InputError(f"{folder}: transformers cannot load it: {describe(error)}") from error
    return model
