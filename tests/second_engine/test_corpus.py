"""The diagnosis against the planted bugs, and the means by which it is measured."""

import itertools
import tempfile
import unittest
from dataclasses import replace
from pathlib import Path

import clean
import numpy as np
from checkpoint import RandomModel
from corpus import Entry, Writer
from planted import SETS
from planted.bug import SUBTLE
from runs import Run, check_dump, make_steps, summary
from test_second_engine import FULL, PROGRAM

SAMPLE = (
    "mask-aligned-top-left",
    "left-pads-reach-conv",
    "gate-clamped-at-seven",
    "router-softmax-twice",
    "rank-missing-from-all-reduce",
    "product-truncated",
    "key-norm-with-query-weight",
    "values-from-first-page",
    "last-head-not-rotated",
    "rope-late-and-interleaved",
)
# With every stage tapped, all others are placed and named.
UNNAMED = {"left-pads-decay-state", "left-pads-attended"}
APPROXIMATIONS = {"fast-inverse-square-root", "softmax-with-quadratic-exp", "shares-divided-with-epsilon"}
UNNAMED_IN_F32 = APPROXIMATIONS | {"sigmoid-from-table", "sigmoid-from-pade"}
MISSED_IN_BF16 = APPROXIMATIONS | {"accumulator-in-bf16", "log2e-to-three-digits"}
BY_NAME = {bug.name: bug for bug in SETS["bugs"]}
BUGS = [BY_NAME[name] for name in (BY_NAME if FULL else SAMPLE)]


class PlantedBugs(unittest.TestCase):
    @classmethod
    def setUpClass(cls):
        folder = tempfile.TemporaryDirectory()
        cls.addClassCleanup(folder.cleanup)
        cls.writer = Writer(Path(folder.name))

    def judge(self, entry):
        report = check_dump(PROGRAM, self.writer.folder / entry.model, self.writer.folder / entry.dump)
        return entry.outcomes(report), f"{entry.about} {summary(report)}"

    def test_each_is_placed_and_named(self):
        for bug in BUGS:
            for dtype in ("bf16", "f32") if FULL else ["bf16"]:
                with self.subTest(bug.name, dtype=dtype):
                    outcomes, said = self.judge(self.writer.bug(bug, dtype)[0])
                    allowed = [{"placed", "named"}]
                    if bug.name in UNNAMED or (dtype == "f32" and bug.name in UNNAMED_IN_F32):
                        allowed.append({"placed", "unexplained"})
                    if dtype == "bf16" and bug.name in MISSED_IN_BF16:
                        allowed += [{"missed"}, {"placed", "unexplained"}]
                    assert outcomes in allowed, said

    def test_each_first_changes_the_tensor_of_its_label(self):
        for bug in itertools.chain(SETS["bugs"], SETS["held-back"]) if FULL else BUGS:
            with self.subTest(bug.name):
                name, error = bug.first_change(self.writer.model(bug.run)[0])
                assert name == (bug.stage if bug.layer is None else f"layers.{bug.layer}.{bug.stage}")
                assert (error < SUBTLE) == (bug.group == "subtle"), error

    def test_right_engines_raise_no_alarm(self):
        groups = clean.groups(None)
        runs = {name: run for own in groups.values() for name, run in own.items()}
        for name in runs if FULL else ["two-sequences-llama"]:
            with self.subTest(name):
                outcomes, said = self.judge(self.writer.clean(name, "clean", runs[name]))
                # Logits alone may be too coarse to rule out a bug, and the report then says so.
                assert outcomes == {"pass"} or (outcomes, runs[name].taps) == ({"inconclusive"}, "logits"), (
                    said
                )

    def test_the_right_engine_ignores_its_pads(self):
        for family in "qwen3_5_moe", "granitemoehybrid":
            run = Run(RandomModel(family, 1, "sa"), "f64", (), make_steps("random", (5, 2, 1)))
            model = self.writer.model(run)[0]
            plain = run.execute(run.engine(model))
            for side in "left", "right":
                padded = replace(run, pad_to=8, pad_side=side).execute(run.engine(model))
                for ours, expected in zip(padded, plain, strict=True):
                    for name, tensor in expected.items():
                        np.testing.assert_allclose(ours[name], tensor, atol=1e-10, err_msg=f"{side}: {name}")

    def test_answers_are_counted_against_the_labels(self):
        bug = Entry("a", "ordinary", "bf16", "all", "model", "", 1, "attn", ["mask", "padding"])
        for layer, stage, cause, expected in [
            (1, "attn", "padding", {"placed", "named"}),
            (1, "attn", "scale", {"placed", "wrongly named"}),
            (2, "attn", "unexplained", {"misplaced", "unexplained"}),
            (1, "mixer_out", "mask", {"misplaced", "named"}),
        ]:
            report = {"verdict": "diverged", "first": {"layer": layer, "stage": stage, "cause": cause}}
            assert bug.outcomes(report) == expected
            assert replace(bug, stage=None).outcomes(report) == {"false alarm"}
        assert bug.outcomes({"verdict": "pass"}) == bug.outcomes({"verdict": "inconclusive"}) == {"missed"}
        assert bug.outcomes({"verdict": "error"}) == {"error"}
