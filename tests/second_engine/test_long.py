"""The judge and the diagnosis on steps that are long enough to be split."""

import tempfile
from dataclasses import replace
from pathlib import Path

import long_runs
from corpus import Writer
from long_runs import DELTA, MAMBA, SLIDING, run_of, scaled
from planted import SETS
from runs import check_dump, summary
from serving import Serving, Tiled, variant
from test_second_engine import FULL, PROGRAM, Judged

RIGHT_SAMPLE = ("fresh-bf16", "ring-repeated", "batch-delta")
BUG_SAMPLE = ("window-ignored-in-prefill", "rope-table-ends")
# All others are named too.
MAY_BE_UNNAMED = {
    "shares-merged-without-rescale",
    "mask-table-ends",
    "softmax-sum-in-f16",
}


class LongSteps(Judged):
    def test_the_serving_engine_agrees_with_the_reference_in_f64(self):
        small = {"kinds": (), "kernels": variant(Tiled, query_tile=4, key_tile=3, share=8, mamba_chunk=4)}
        models = {name: scaled(name, 12) for name in ("longrope", "dynamic")}
        models |= {name: scaled(name) for name in ("yarn", "llama3")}
        models |= {"delta": DELTA, "mamba": MAMBA}
        models |= dict.fromkeys(("whole", "trimmed", "ring"), replace(SLIDING, window=6))
        runs = {}
        for name, model in models.items():
            layers = variant(Serving, micro_batch=7, sliding=name if model.window else "whole")
            runs[name] = run_of(model, "f64", (11, 1, 1, 10, 1), layers=layers, **small)
        self.assert_all_pass(runs)

    def test_right_engines_pass(self):
        runs = {name: run for group in long_runs.groups().values() for name, run in group.items()}
        self.assert_all_pass(runs if FULL else {name: runs[name] for name in RIGHT_SAMPLE})

    def test_bugs_are_placed_and_named(self):
        for bug in SETS["long"]:
            if not FULL and bug.name not in BUG_SAMPLE:
                continue
            with self.subTest(bug.name), tempfile.TemporaryDirectory() as folder:
                writer = Writer(Path(folder))
                assert bug.first_change(writer.model(bug.run)[0])[0] == f"layers.{bug.layer}.{bug.stage}"
                entry = writer.bug(bug, "bf16")[0]
                report = check_dump(PROGRAM, writer.folder / entry.model, writer.folder / entry.dump)
                allowed = ["named", "unexplained"] if bug.name in MAY_BE_UNNAMED else ["named"]
                assert entry.outcomes(report) in [{"placed", each} for each in allowed], summary(report)
