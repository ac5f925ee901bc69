"""A reference that is written in Python."""

import copy
import itertools
import threading
import time

import numpy as np
import pytest
from own_model import SCHEMA, UNGATED, VOCAB, WIDTH, OwnEngine, OwnReference, W
from support import place, python

import firstdiff
from firstdiff import InputError

SHORT = firstdiff.Scenario().eval([5, 9, 2]).eval([7])


def run(reference=None, bug=None, **options):
    options = {"scenario": SHORT, "engine_options": {"bug": bug}, **options}
    return firstdiff.run(reference or OwnReference(), OwnEngine, precision="f32", **options)


@pytest.mark.parametrize("scenario", ["basic", "fork"])
def test_a_right_engine_passes_in_every_tensor(scenario):
    report = run(scenario=scenario)
    report.assert_passed()
    names = {t.stage if t.layer is None else f"layers.{t.layer}.{t.stage}" for t in report.tensors}
    assert names == {tensor["name"] for tensor in SCHEMA["tensors"]}
    assert (report.data["model"]["family"], report.unchecked) == ("own", None)


@pytest.mark.parametrize(
    ("bug", "layer", "stage", "cause", "words"),
    [
        ("relu", 0, "drive", "activation", "ReLU in place of tanh"),
        ("no bias", 0, "drive", "term_dropped", "bias"),
        ("memory not written", 0, "memory", "state_not_written", "memory"),
        ("late query", 1, "query", "rope_position", "+1"),
        ("tiled heads", 1, "glance", "head_mapping", "head"),
        ("no residual", 1, "output", "term_dropped", "residual"),
    ],
)
def test_a_bug_in_decode_is_placed_and_named(bug, layer, stage, cause, words):
    report = run(bug=bug)
    assert place(report) == (1, layer, stage, cause)
    assert words in report.first.message


def test_a_departure_is_named_and_can_be_declared():
    report = run(bug="ungated")
    assert place(report) == (0, 1, "blend", "term_dropped")
    assert UNGATED in report.first.message
    run(bug="ungated", conventions=["ungated"]).assert_passed()
    assert place(run(conventions=["ungated"]))[:3] == (0, 1, "blend")


def test_its_own_names_serve_for_waivers_and_captures():
    assert run(bug="relu", waivers=[firstdiff.Waiver(stage="drive", reason="planted")])
    assert {t.stage for t in run(stages=["keep", "logits"]).tensors} == {"keep", "logits"}


def test_the_other_jobs_take_it_too(tmp_path):
    reference, good, bad = OwnReference(), tmp_path / "good.h5", tmp_path / "bad.h5"
    options = {"engine": OwnEngine, "precision": "f32"}
    bug = {"engine_options": {"bug": "relu"}}
    assert firstdiff.record(reference, **options, out=good)["layers.0.memory", 0].shape == (1, WIDTH)
    firstdiff.record(reference, **options, **bug, out=bad)
    firstdiff.check(reference, good).assert_passed()
    assert place(firstdiff.check(reference, bad)) == (2, 0, "drive", "activation")
    assert place(firstdiff.diff(good, bad, model=reference))[:3] == (2, 0, "drive")
    assert len(firstdiff.shrink(reference, **options, **bug).steps) == 1
    with pytest.raises(InputError, match=f"vocabulary of {VOCAB} tokens"):
        firstdiff.run(reference, **options, tokens=[VOCAB])


class Failing(OwnReference):
    """Raises in one call of a layer, which may serve the judge, the free run or the diagnosis."""

    def __init__(self, fatal_call=None):
        self.calls, self.fatal_call = itertools.count(), fatal_call

    def layer(self, p, index, h):
        if next(self.calls) == self.fatal_call:
            raise ZeroDivisionError("the reference's own")
        return super().layer(p, index, h)


class FailingElsewhere(OwnReference):
    def layer(self, p, index, h):
        if threading.current_thread() is not threading.main_thread():
            raise ZeroDivisionError("on another thread")
        time.sleep(0.1)  # so that another takes a share, however busy the machine is
        return super().layer(p, index, h)


def fail_at_each_turn():
    whole = Failing()
    assert place(run(whole, "relu")) == (1, 0, "drive", "activation")
    failing = [Failing(call) for call in np.linspace(0, next(whole.calls) - 1, 8, dtype=int)]
    for reference in [*failing, FailingElsewhere()]:
        with pytest.raises(ZeroDivisionError) as raised:
            run(reference, "relu")
        assert raised.traceback[-1].name == "layer"


def test_an_exception_on_any_thread_is_an_error_and_never_a_verdict(monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "4")
    result = python("import test_reference; test_reference.fail_at_each_turn()")
    assert (result.returncode, result.stderr) == (0, "")


def test_an_exception_leaves_no_earlier_verdict(tmp_path):
    run(out=tmp_path).assert_passed()
    with pytest.raises(ZeroDivisionError):
        run(Failing(0), out=tmp_path)
    assert not list(tmp_path.glob("report.*"))


def twice(call):
    return [call(), call()]


@pytest.mark.parametrize(
    ("block", "message"),
    [
        (lambda p, h: p.value("normd", h), "no 'normd' .* did you mean 'normed'"),
        (lambda p, h: p.value("normed", h[:, 1:]), r"layers.0.normed: the value is \[\d+, 31\], not"),
        (lambda p, h: p.value("normed", h[0]), "2 axes"),
        (lambda p, h: p.value("memory", h), "it is a state"),
        (lambda p, h: twice(lambda: p.value("normed", h)), "makes it twice"),
        (lambda p, h: p.value("output", h), "layers.0.normed: .* did not make it"),
        (lambda p, h: p.linear("keep", h, W["keep"][:, 1:]), r"the weight is \[32, 31\], not \[32, 32\]"),
        (lambda p, h: p.linear("keep", h, np.eye(WIDTH, dtype=int)), "floating-point"),
        (lambda p, h: p.linear("keep", h, W["keep"], [1]), "the bias"),
        (lambda p, h: twice(lambda: p.linear(("keep", "x"), h, W["keep"])), "same site"),
        (lambda p, h: p.norm("normed", h, np.ones(5), eps=0), "does not divide"),
        (lambda p, h: p.activate("keep", "sigmod", h), "did you mean 'sigmoid'"),
        (lambda p, h: p.add("output", h, h[1:]), "the second operand"),
        (lambda p, h: p.rotate("keep", h, np.ones(5), head_size=8, theta=1), "a frequency for each pair"),
        (lambda p, h: p.dot("keep", h, h), "the second factor"),
        (lambda p, h: p.causal_softmax("keep", p.segments[0], h), "the scores"),
        (lambda p, h: p.earlier(("keep", "x"), "layers.0.drive"), "of an earlier layer"),
        (lambda p, h: p.extend("memory", p.segments[0], h), "neither a cache nor a window"),
        (lambda p, h: p.store("memory", p.segments[0], h[:1, 1:]), "the value"),
        (lambda p, h: twice(lambda: p.store("memory", p.segments[0], h[:1])), "once for each segment"),
        (lambda p, h: OwnReference().layer(p, 0, h) + 1, "output: the block must return it"),
    ],
)
def test_a_wrong_block_is_refused(block, message):
    reference = OwnReference()
    reference.layer = lambda p, index, h: block(p, h)
    with pytest.raises(InputError, match=message):
        run(reference)


def test_a_block_can_neither_keep_its_pass_nor_start_a_job():
    class Keeping(OwnReference):
        def head(self, p, x):
            self.kept = p
            with pytest.raises(RuntimeError, match="cannot start a job"):
                run()
            return super().head(p, x)

    reference = Keeping()
    run(reference).assert_passed()
    with pytest.raises(RuntimeError, match="until that block returns"):
        reference.kept.value("logits", np.zeros((1, VOCAB)))


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("logits", {"name": "scores"}, "final_norm and logits"),
        ("layers.1.output", {"row": [3]}, "layer 1 must end with an output"),
        ("layers.1.keys", {"row": [1, 8]}, "keys needs a source"),
        ("layers.0.memory", {"rows": 0}, "memory has no rows"),
        ("layers.0.keep", {"kind": "vague"}, "'vague' is not a known kind"),
    ],
)
def test_a_schema_that_cannot_be_judged_is_refused(name, change, message):
    reference = OwnReference()
    reference.schema = copy.deepcopy(SCHEMA)
    next(tensor for tensor in reference.schema["tensors"] if tensor["name"] == name).update(change)
    with pytest.raises(InputError, match=f"the reference's schema: .*{message}"):
        run(reference)
