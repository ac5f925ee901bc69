"""The judge against an engine that shares no code with it. FIRSTDIFF_PROGRAM is the path of firstdiff."""

import json
import math
import os
import tempfile
import unittest
from dataclasses import replace
from pathlib import Path

import cases
import numpy as np
from arithmetic import Arithmetic, round_to
from checkpoint import FAMILIES, RandomModel, read_safetensors
from engine import Engine
from routines import Kernels
from runs import Run, make_steps, random_run, summary

ROOT = Path(__file__).resolve().parents[2]
PROGRAM = Path(os.environ.get("FIRSTDIFF_PROGRAM", ROOT / "build/bin/firstdiff"))
TRAINED = os.environ.get("FIRSTDIFF_TRAINED_MODEL")
FULL = os.environ.get("FIRSTDIFF_FULL") == "1"


class Judged(unittest.TestCase):
    def check(self, run):
        with tempfile.TemporaryDirectory() as folder:
            return run.check(PROGRAM, Path(folder))

    def assert_all_pass(self, runs):
        for name, run in runs.items():
            with self.subTest(name):
                report = self.check(run)
                assert report["verdict"] == "pass", f"{run}: {summary(report)}"

    def first_divergence(self, run, stage):
        report = self.check(run)
        assert report["verdict"] == "diverged", summary(report)
        assert (report["first"]["layer"], report["first"]["stage"]) == (run.bug_layer, stage), summary(report)
        return report["first"]


class TheEngine(Judged):
    def test_agrees_with_transformers(self):
        dump = ROOT / "fixtures/dumps/clean_fp32"
        for kernels in Kernels("f64"), Kernels("f32", ["chunked-delta", "flash-attention", "3xtf32"]):
            engine = Engine(ROOT / "fixtures/dumps/model", kernels)
            for i, step in enumerate(json.loads((dump / "manifest.json").read_text())["steps"]):
                taps, expected = engine.eval(step["tokens"]), read_safetensors(dump / f"{i}.safetensors")
                assert "logits" in expected
                for name, tensor in expected.items():
                    ours = taps[name].ravel()[-tensor.size :]  # The logits may be the last row alone.
                    assert np.linalg.norm(ours - tensor.ravel()) < 1e-4 * np.linalg.norm(tensor), (i, name)

    def test_agrees_with_the_reference_in_f64(self):
        steps = make_steps("random", (5, 3, 1))
        models = [
            RandomModel(family, 1, "aa" if family in ("llama", "qwen3") else "sa") for family in FAMILIES
        ]
        self.assert_all_pass({model.family: Run(model, "f64", (), steps) for model in models})

    def test_chunks_compute_the_recurrence(self):
        random = np.random.RandomState(0)
        q, k, v = random.standard_normal((3, 150, 2, 16)).astype(np.float32)
        beta, g = random.uniform(size=(2, 150, 2)).astype(np.float32)
        operands = q, k, v, beta, -0.05 * g, random.standard_normal((2, 16, 16)).astype(np.float32)
        expected = Kernels("f32").delta_net(*operands)
        for dtype, tolerance in ("f32", 1e-5), ("f16", 5e-3), ("bf16", 4e-2):
            for ours, theirs in zip(
                Kernels(dtype, ["chunked-delta"]).delta_net(*operands), expected, strict=True
            ):
                assert tolerance / 1000 < np.abs(ours - theirs).max() < tolerance, dtype

    def test_bf16_rounds_ties_to_even(self):
        values = 1 + np.array([1, 3, 1.01, 0.99]) / 256
        assert list(round_to("bf16", -values)) == [-1, -1 - 4 / 256, -1 - 2 / 256, -1]

    def test_approximations_stay_within_their_published_bounds(self):
        x = np.linspace(-1, 1, 20001).astype(np.float32)
        gpu, exact = Arithmetic("f32", ["approx-tanh", "fast-sincos", "gpu-exp"]), Arithmetic("f64")
        for function, reach, bound in [
            (Arithmetic.sigmoid, 20, 2**-12),
            (Arithmetic.cos_sin, math.pi, 2**-20.5),
            (Arithmetic.cos_sin, 100 * math.pi, 2**-14.7),
            (Arithmetic.exp, 0.5, 2**-22),
        ]:
            error = np.subtract(function(gpu, x * reach), function(exact, (x * reach).astype(np.float64)))
            assert bound / 8 < np.abs(error).max() <= bound, (function.__name__, reach)

    def test_tensor_cores_lose_half_a_unit_in_each_block(self):
        a, b = round_to("f16", np.random.RandomState(0).uniform(size=(2, 8, 4096)))
        exact = a.astype(np.float64) @ b.T
        loss = 1 - Arithmetic("f16", ["tensor-cores"]).matmul(a, b.T) / exact
        assert 0.5 < loss.mean() / (4096 / 16 / 2 * 2**-24) < 1  # The running sum is half of the whole.


class CorrectEngines(Judged):
    def test_coherent_and_absolute_errors_pass(self):
        self.assert_all_pass(cases.CORRECT | ({"long-gpu-exp": cases.LONG_GPU_EXP} if FULL else {}))

    def test_undeclared_choices_are_named(self):
        for name, stage, words in [
            ("approx-tanh", "conv", ['"approximate"', '"tanh"']),
            ("fast-sincos", "q_rope", ['"approximate"', '"sincos"']),
            ("3xtf32", "q_proj", ['"accumulator"', '"truncating"']),
        ]:
            with self.subTest(name):
                first = self.first_divergence(replace(cases.CORRECT[name], declare_choices=False), stage)
                assert first["cause"] == "precision", first["message"]
                assert all(word in first["message"] for word in words), first["message"]


class LongContext(Judged):
    def test_noisy_sums_are_not_blamed_on_the_taps(self):
        report = self.check(cases.LONG_F16_ATTENTION)
        assert report["verdict"] in ("pass", "inconclusive"), summary(report)
        assert "too coarse" not in summary(report), summary(report)


class Bugs(Judged):
    def test_a_factor_that_varies_by_row_is_no_scale(self):
        for name in "norm-skips-channels", "norm-sum-stagnates":
            with self.subTest(name):
                first = self.first_divergence(cases.FACTORS[name], "mixer_norm")
                assert first["cause"] != "scale", first["message"]

    def test_a_constant_factor_is_a_scale(self):
        for name, stage in ("norm-too-large", "mixer_norm"), ("projection-too-large", "mixer_out"):
            with self.subTest(name):
                first = self.first_divergence(cases.FACTORS[name], stage)
                assert first["cause"] == "scale", first["message"]

    def test_a_softmax_scale_lists_the_sites_that_fit(self):
        for name, stage in ("softmax-scale", "attn"), ("softmax-scale-outputs", "output"):
            with self.subTest(name):
                first = self.first_divergence(cases.FACTORS[name], stage)
                said = f"{first['message']} {first['candidates']}"
                assert "each score" in said, said
                assert "k_cache" in said, said

    def test_honest_noise_hides_no_bug(self):
        for name, (run, stage) in cases.AMID_NOISE.items():
            with self.subTest(name):
                self.first_divergence(run, stage)


class Sweep(Judged):
    def test_random_correct_engines_pass(self):
        self.assert_all_pass({f"seed {seed}": random_run(seed) for seed in range(300 if FULL else 24)})


@unittest.skipUnless(TRAINED, "FIRSTDIFF_TRAINED_MODEL is not set")
class TrainedModel(Judged):
    def test_correct_engines_pass(self):
        runs = cases.trained(Path(TRAINED))
        self.assert_all_pass(
            runs if FULL else {name: runs[name] for name in ("serial-norm", "fast-math-code")}
        )
