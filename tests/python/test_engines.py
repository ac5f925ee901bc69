import traceback

import numpy as np
import pytest
from numpy_engine import Generating, Minimal, Opaque, Raising, Stateful
from support import FULL, place

import firstdiff
from firstdiff import AdapterError, EngineError, EngineInfo, InputError, Scenario

MODEL = "tiny:qwen2"
LONG = {"prompt-63", "prompt-64", "prompt-129", "long-decode", "generate-long-prefix"}


@pytest.mark.parametrize("scenario", [name for name in firstdiff.scenarios() if FULL or name not in LONG])
def test_an_engine_with_every_method_passes(scenario):
    firstdiff.run(MODEL, Generating, scenario=scenario).assert_passed()


@pytest.mark.parametrize("scenario", ["interleaved", "slot-reuse", "rollback", "generate-same-prompt"])
def test_a_scenario_is_skipped_without_its_methods(scenario):
    report = firstdiff.run(MODEL, Minimal, scenario=scenario)
    assert (report.verdict, report.scenarios[0].verdict) == ("inconclusive", "skipped")
    assert "does not support" in report.scenarios[0].reason


def test_the_engine_is_told_its_configuration_and_believed_about_itself():
    seen = []

    def make(config):
        seen.append(config)
        engine = Minimal(config)
        engine.info = EngineInfo(name="mine", multi_sequence=True, conventions=["l2-norm-floor"])
        return engine

    options = {"scenario": "interleaved", "precision": "f32", "engine_options": {"a": "b=c"}}
    report = firstdiff.run(MODEL, make, **options)
    report.assert_passed()
    assert [(c.precision, c.sequences, c.taps, c.options) for c in seen] == [("f32", 2, True, {"a": "b=c"})]
    engine = report.data["engine"]
    assert (engine["name"], engine["precision"]) == ("mine", {"activations": "f32"})
    assert engine["conventions"] == ["l2-norm-floor"]
    assert firstdiff.run(MODEL, make, no_conventions=True, **options).data["engine"]["conventions"] == []


def in_bf16(x):
    """Still float32, as NumPy has no bfloat16."""
    return ((np.ascontiguousarray(x).view(np.uint32) + 0x8000) & 0xFFFF0000).view(np.float32)


def with_taps(change):
    class Changed(Stateful):
        def eval(self, seq, tokens, tap):
            super().eval(seq, tokens, lambda name, value: tap(name, change(name, value)))

    return Changed


def test_an_undeclared_float32_engine_is_held_to_float32(tmp_path):
    class Off(Minimal):
        def mlp(self, i, x):
            return super().mlp(i, x) * np.float32(1.005 if i == 1 else 1)

        def eval(self, seq, tokens, tap):
            tap("embed", self.weights["model.embed_tokens.weight"][tokens])
            super().eval(seq, tokens, tap)

    report = firstdiff.run(MODEL, Off, out=tmp_path)
    assert place(report)[:3] == (0, 1, "mlp_out")
    assert report.data["engine"]["precision"] == {"activations": "f32"}
    assert place(firstdiff.check(MODEL, tmp_path / "candidate.h5")) == place(report)


@pytest.mark.parametrize(
    ("change", "asked", "judged"),
    [
        (lambda name, x: x.astype(np.float64), "bf16", "f32"),
        (lambda name, x: x.astype(np.float16), "bf16", "f16"),
        (lambda name, x: x.astype(np.float16) if "mlp_out" in name else x, "bf16", "f16"),
        (lambda name, x: in_bf16(x), "bf16", "bf16"),
        (lambda name, x: in_bf16(x) if "mlp_out" in name else x, "bf16", "f32"),
        (lambda name, x: 0 * x, "bf16", "f32"),
        (lambda name, x: x.astype(np.float16), "f32", "f32"),
    ],
)
def test_an_undeclared_precision_is_that_of_the_tensors(change, asked, judged):
    report = firstdiff.run(MODEL, with_taps(change), precision=asked, scenario="prompt-2")
    assert report.data["engine"]["precision"] == {"activations": judged}


def test_an_undeclared_cache_has_its_own_type():
    class HalfCache(Stateful):
        def states(self, seq, tap):
            super().states(seq, lambda name, value: tap(name, value.astype(np.float16)))

    report = firstdiff.run(MODEL, HalfCache, scenario="prompt-2")
    report.assert_passed()
    assert report.data["engine"]["precision"] == {"activations": "f32", "kv_cache": "f16"}


@pytest.mark.parametrize(
    ("error", "message"),
    [
        (AdapterError("unknown cache"), "says nothing of the engine: unknown cache"),
        (MemoryError(), "on this machine: MemoryError"),
        (RuntimeError("DefaultCPUAllocator: can't allocate memory"), "on this machine"),
    ],
)
def test_an_adapters_failure_and_a_lack_of_memory_are_no_verdict(error, message):
    def fail(name, value):
        raise error

    with pytest.raises(EngineError, match=message) as raised:
        firstdiff.run(MODEL, with_taps(fail))
    assert raised.value.__cause__ is error


def test_a_timeout_that_could_stop_nothing_is_refused_and_leaves_no_earlier_verdict(tmp_path):
    firstdiff.run(MODEL, "reference", out=tmp_path, decode=1)
    assert (tmp_path / "report.md").exists()
    with pytest.raises(InputError, match="timeout cannot stop a Python engine"):
        firstdiff.run(MODEL, Minimal, timeout=5, out=tmp_path)
    assert not (tmp_path / "report.md").exists()


def test_the_states_of_an_idle_sequence_are_checked():
    class Careless(Stateful):
        def reset(self, seq):
            self.caches = {s: {i: (0 * k, v) for i, (k, v) in c.items()} for s, c in self.caches.items()}

    first = firstdiff.run(MODEL, Careless, scenario=Scenario().eval([1, 2]).reset(seq=1)).first
    assert (first.step, first.seq, first.layer, first.stage) == (1, 0, 0, "k_cache")


def test_a_rollback_may_run_tokens_again():
    class Recomputing(Stateful):
        def rollback(self, seq, count):
            self.reset(seq)
            self.eval(seq, [1, 2], lambda name, value: None)
            return 0

    scenario = Scenario().eval([1]).eval([2]).eval([3]).rollback(1).eval([4])
    firstdiff.run(MODEL, Recomputing, scenario=scenario).assert_passed()


def test_generate_passes_on_its_tokens_alone():
    report = firstdiff.run(MODEL, Opaque, scenario="generate-two-checkpoints")
    report.assert_passed()
    assert report.compared == 0


@pytest.mark.parametrize(("base", "message"), [(Generating, "at position 2"), (Opaque, "chose token")])
def test_a_prefix_cache_that_ignores_the_tokens_is_caught(base, message):
    class Careless(base):
        def usable(self, prefix, prompt):
            return len(prefix) < len(prompt)

    scenario = Scenario().generate([1, 2, 3, 4], 1).generate([1, 2, 8, 9, 5], 8)
    report = firstdiff.run(MODEL, Careless, scenario=scenario)
    assert place(report) == (1, None, None, "wrong_tokens")
    assert message in report.first.message


def test_an_endless_generator_is_stopped():
    class Endless(Minimal):
        def generate(self, request):
            while True:
                yield 1

    assert firstdiff.run(MODEL, Endless, scenario="generate-same-prompt").first.cause == "wrong_tokens"


def test_an_exception_is_a_verdict_that_keeps_its_traceback():
    report = firstdiff.run(MODEL, Raising)
    assert place(report) == (2, None, None, "engine_error")
    assert "ZeroDivisionError: no room" in report.first.message
    assert "numpy_engine.py" in report.first.message
    assert report.compared > 0
    assert traceback.extract_tb(report.exception.__traceback__)[-1].name == "eval"
    with pytest.raises(AssertionError) as failure:
        report.assert_passed()
    assert failure.value.__cause__ is report.exception


@pytest.mark.parametrize("method", ["__init__", "eval", "states"])
def test_keyboard_interrupt_is_no_verdict(method):
    def interrupt(*args):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        firstdiff.run(
            MODEL, type("Stopped", (Generating,), {method: interrupt}), scenario="generate-same-prompt"
        )


def test_a_constructor_may_fail_or_refuse():
    def refuse(config):
        raise InputError("not this model")

    with pytest.raises(EngineError, match="cannot load the model: KeyError") as raised:
        firstdiff.run(MODEL, lambda config: {}["x"])
    assert isinstance(raised.value.__cause__, KeyError)
    with pytest.raises(InputError, match="not this model"):
        firstdiff.run(MODEL, refuse)


@pytest.mark.parametrize(
    ("members", "message"),
    [
        ({"eval": None}, "no method eval"),
        ({"save": print}, "both of save and restore"),
        ({"info": {}}, "must be a firstdiff.EngineInfo"),
        ({"info": EngineInfo(precision={"activations": "f8"})}, "not bf16"),
        ({"info": EngineInfo(conventions=["mine"])}, "mine"),
    ],
)
def test_a_class_that_is_no_engine_is_refused(members, message):
    with pytest.raises(InputError, match=message):
        firstdiff.run(MODEL, type("Odd", (), {"__init__": lambda *_: None, "eval": print, **members}))


def test_a_python_engine_has_no_faults():
    with pytest.raises(InputError, match="no faults"):
        firstdiff.run(MODEL, Minimal, fault="spin")


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("layers.0.outptu", np.zeros(64), "did you mean 'layers.0.output'"),
        ("layers.9.output", np.zeros(64), "no tensor layers.9.output"),
        ("embed", np.zeros(63), "has shape [63]"),
        ("embed", np.zeros((2, 64)), "has shape [2, 64]"),
        ("embed", np.zeros(64, np.int32), "not of a floating-point type"),
        ("logits", np.zeros(256), "sent twice"),
    ],
)
def test_a_wrong_tap_is_the_engines_error(name, value, message):
    class Wrong(Minimal):
        def eval(self, seq, tokens, tap):
            super().eval(seq, tokens, tap)
            tap(name, value)

    first = firstdiff.run(MODEL, Wrong, scenario="prompt-1").first
    assert first.cause == "engine_error"
    assert message in first.message


def test_a_refused_tap_counts_though_the_engine_swallows_the_exception():
    class Deaf(Minimal):
        def eval(self, seq, tokens, tap):
            super().eval(seq, tokens, tap)
            with pytest.raises(RuntimeError):
                tap("embed", np.zeros(3))

    assert firstdiff.run(MODEL, Deaf).first.cause == "engine_error"


def test_strides_and_byte_order_do_not_matter_and_a_kept_tap_is_dead():
    kept = []

    class Odd(Minimal):
        def eval(self, seq, tokens, tap):
            kept.append(tap)
            super().eval(seq, tokens, lambda name, value: tap(name, np.asfortranarray(value, ">f4")))

    firstdiff.run(MODEL, Odd).assert_passed()
    with pytest.raises(RuntimeError, match="only until"):
        kept[0]("embed", np.zeros(64))
