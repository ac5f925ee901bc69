"""The judge against quantised engines whose quantisers share no code with it."""

import itertools
import random
import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np
from arithmetic import ANY
from checkpoint import RandomModel, read_safetensors, write_safetensors
from quantisers import AWQ_ORDER, as_mlx, caching, changed, in_4_bits, quantise, with_inputs
from routines import Kernels
from runs import PROMPTS, TAPS, Run, check_dump, make_steps, summary
from test_second_engine import FULL, PROGRAM, Judged

MODEL = RandomModel("qwen3", 3, "aa", heads=4, kv_heads=2, head_size=64, mlp=128)
PLAIN = Run(MODEL, "bf16", (), make_steps("random", (9, 3, 1, 1)))
CACHES = (
    "fp8_e4m3",
    "fp8_e5m2",
    "q8_0",
    "q5_0",
    "q5_1",
    "q4_0",
    "q4_1",
    "iq4_nl",
    "int8:64",
    "affine8:32",
    "affine4:64",
)


def cached(name, declared=(), **how):
    return replace(PLAIN, kernels=caching(name, **how), declared={"kv_cache": name, **dict(declared)})


def random_quantised_run(seed):
    draw = random.Random(seed)
    name, declared, how = CACHES[seed % len(CACHES)], {}, {}
    if "fp8" in name:
        how["scale"] = draw.choice([1.0, 0.037, 0.004, None])
        declared["kv_scale"] = how["scale"] or "dynamic"
    elif ":" not in name:
        declared["kv_rotation"] = how["rotation"] = draw.choice([0, 64])
    if draw.random() < 0.3:
        declared["kv_fresh"], how["fresh"] = "unquantised", True
    steps = make_steps(draw.choice(["random", *PROMPTS[:3]]), (draw.choice([5, 33, 66]), 1, 1, 1), seed)
    model = replace(
        MODEL,
        family=draw.choice(["llama", "qwen3"]),
        seed=seed,
        outlier=draw.choice([1, 30]),
    )
    return replace(
        cached(name, declared, **how),
        model=model,
        dtype=draw.choice(ANY),
        steps=steps,
        taps=draw.choice(["all", *TAPS]),
    )


class Quantised(Judged):
    def assert_named(self, run, stage, cause, *words):
        first = self.first_divergence(run, stage)
        assert first["cause"] == cause, first["message"]
        assert all(word in first["message"] for word in words), first["message"]


class QuantisedArithmetic(Quantised):
    def test_a_right_cache_raises_no_alarm(self):
        for seed in range(330 if FULL else len(CACHES)):
            run = random_quantised_run(seed)
            with self.subTest(seed=seed, **run.declared):
                report = self.check(run)
                # A coarse cache that is not tapped may hide a bug, and the report then says so.
                allowed = ("pass",) if run.is_tapped("k_cache") else ("pass", "inconclusive")
                assert report["verdict"] in allowed, f"{run}: {summary(report)}"

    def test_a_value_between_two_levels_may_go_up_beside_a_scale_that_did(self):
        # Its error is then half a step and the scale's error on a whole one. One value in 300,000 does that.
        steps = make_steps("random", (200,))
        wide = replace(MODEL, layers="a", heads=16, kv_heads=16, vocab=256)
        self.assert_all_pass({"q4_0": replace(cached("q4_0"), model=wide, dtype="f32", steps=steps)})

    def test_a_small_error_in_a_caches_scale_shows(self):
        for name in CACHES if FULL else ("fp8_e4m3", "q8_0", "q4_0"):
            factor = 1.25 if name == "iq4_nl" else 1.1 if name == "affine4:64" else 1.03

            def spoil(blocks, factor=factor):
                return replace(blocks, scale=blocks.scale * factor)

            with self.subTest(name):
                self.first_divergence(cached(name, spoil=spoil), "k_cache")

    def test_attention_is_as_sharp_behind_a_tapped_cache(self):
        first = self.first_divergence(replace(cached("q4_0", on_reading=1.001), dtype="f32"), "attn")
        assert first["cause"] != "precision", first["message"]

    def test_old_rows_get_no_second_allowance(self):
        class Drifting(caching("q4_0")):
            def from_cache(self, cache, new_rows):
                cache[:9] *= 1.02 if len(cache) == 13 else 1
                return cache

        run = replace(cached("q4_0"), dtype="f32", kernels=Drifting, steps_without_states=(1,))
        self.first_divergence(run, "k_cache")

    def test_a_cache_may_be_quantised_after_the_prompt(self):
        class Late(caching("affine4:64")):
            def to_cache(self, rows):
                return rows if len(rows) > 1 else super().to_cache(rows)

            def from_cache(self, cache, new_rows):
                if len(cache) == 41:
                    cache[:40] = super().to_cache(cache[:40])
                return cache

        run = replace(
            PLAIN,
            kernels=Late,
            dtype="f16",
            steps=make_steps("random", (40, 1, 1)),
            declared={"decode": {"kv_cache": "affine4:64"}},
        )
        self.assert_all_pass({taps: replace(run, taps=taps) for taps in ("all", "outputs")})

    def test_a_scale_that_loses_the_cache_is_no_pass(self):
        for scale in 1e6, 1e-3:
            report = self.check(cached("fp8_e4m3", {"kv_scale": scale}, scale=scale))
            assert report["verdict"] == "inconclusive", summary(report)
            assert "kv_scale" in report["reason"]

    def test_an_error_of_about_a_step_gets_no_cause_for_that_alone(self):
        for name, spoil in [
            ("q4_0", lambda b: replace(b, offset=0.1)),
            ("fp8_e4m3", lambda b: replace(b, scale=b.scale * np.float32([[1.03], [0.97]]))),
        ]:
            with self.subTest(name):
                self.assert_named(cached(name, spoil=spoil), "k_cache", "unexplained")

    def test_a_caches_bugs_are_named(self):
        for name, spoil, cause in [
            ("q4_0", lambda b: replace(b, level=b.level + 1), "zero_point"),
            ("q4_1", lambda b: replace(b, level=np.roll(b.level, 16, -1)), "layout"),
            ("q8_0", lambda b: replace(b, scale=np.roll(b.scale, 1, 1)), "block_scale"),
            ("fp8_e4m3", lambda b: replace(b, level=np.clip(b.level, -1.5, 1.5)), "saturation"),
            ("fp8_e4m3", lambda b: replace(b, scale=b.scale * 0.7), "scale"),
        ]:
            with self.subTest(cause):
                self.assert_named(cached(name, spoil=spoil), "k_cache", cause)

    def test_a_scale_that_is_too_small_saturates(self):
        self.assert_named(cached("fp8_e4m3", scale=0.003), "k_cache", "saturation")

    def test_an_undeclared_cache_is_named_with_its_line(self):
        cases = [(name, dtype, taps) for name in CACHES for dtype in ("f32", "bf16") for taps in TAPS[:2]]
        for name, dtype, taps in cases if FULL else cases[2::9]:
            run = replace(cached(name), declared={}, dtype=dtype, taps=taps)
            if taps != "all" and dtype == "bf16" and "8" in name and "fp8" not in name:
                continue  # Behind attention, that is within bf16's own noise.
            with self.subTest(name, dtype=dtype, taps=taps):
                self.assert_named(
                    run, "k_cache" if taps == "all" else "attn", "precision", f'"kv_cache": "{name}"'
                )

    def test_what_else_a_cache_must_declare_is_named(self):
        line = '"stages": {"k_cache": {"kv_cache": "q4_0", "kv_rotation": 64}}'
        self.assert_named(cached("q4_0", rotation=64), "k_cache", "precision", line)
        self.assert_named(cached("fp8_e4m3", scale=0.045), "k_cache", "precision", '"kv_scale": "dynamic"')
        self.assert_named(cached("q4_0", fresh=True), "attn", "precision", '"kv_fresh": "unquantised"')

    def test_a_declaration_holds_for_its_layers_alone(self):
        run = replace(PLAIN, bug=caching("q4_0"), bug_layer=1)
        self.assert_all_pass({"right": replace(run, declared={"layers": {"1": {"kv_cache": "q4_0"}}})})
        self.first_divergence(replace(run, declared={"layers": {"0": {"kv_cache": "q4_0"}}}), "k_cache")
        self.first_divergence(
            replace(run, declared={"kv_cache": "q4_0", "layers": {"1-1": {"kv_cache": "bf16"}}}), "k_cache"
        )

    def test_quantised_inputs_pass_if_declared_and_are_named_if_not(self):
        cases = list(
            itertools.product(
                ["fp8_e4m3", "fp8_e4m3:32", "fp8_e5m2", "int8:32"], ["f32", "bf16"], ["all", "outputs"]
            )
        )
        for name, dtype, taps in cases if FULL else cases[2:8:3]:
            run = replace(
                PLAIN, kernels=with_inputs(name), dtype=dtype, taps=taps, model=replace(MODEL, outlier=30)
            )
            with self.subTest(name, dtype=dtype, taps=taps):
                report = self.check(replace(run, declared={"matmul_input": name}))
                assert report["verdict"] == "pass" or (report["verdict"], taps) == (
                    "inconclusive",
                    "outputs",
                ), summary(report)
                if dtype == "f32" or (taps == "all" and "fp8" in name):
                    line = f'"matmul_input": "{name.replace("int8:32", "int8")}"'
                    self.assert_named(run, "q_proj" if taps == "all" else "output", "precision", line)

    def test_fp8_inputs_do_not_hide_a_factor(self):
        run = replace(
            PLAIN, kernels=with_inputs("fp8_e4m3", factor=1.1), declared={"matmul_input": "fp8_e4m3"}
        )
        self.assert_named(run, "q_proj", "scale")

    def test_random_right_fp8_inputs_raise_no_alarm(self):
        for seed in range(200 if FULL else 2):
            draw = random.Random(seed)
            name, scale = draw.choice(
                [("fp8_e4m3", None), ("fp8_e4m3:32", None), ("fp8_e5m2", None), ("fp8_e4m3", 1.0)]
            )
            model = replace(
                MODEL, seed=seed, hidden=draw.choice([64, 256]), outlier=draw.choice([1, 30, 300])
            )
            steps = make_steps(draw.choice(PROMPTS[:3]), (draw.choice([5, 66]), 1), seed)
            run = Run(
                model,
                draw.choice(ANY),
                (),
                steps,
                kernels=with_inputs(name, scale),
                declared={"matmul_input": name},
            )
            with self.subTest(seed=seed, name=name, scale=scale):
                report = self.check(run)
                assert report["verdict"] == "pass", summary(report)

    def test_a_clipped_input_is_saturation(self):
        run = replace(
            PLAIN, kernels=with_inputs("fp8_e4m3", limit=2.0), declared={"matmul_input": "fp8_e4m3"}
        )
        self.assert_named(replace(run, model=replace(MODEL, outlier=30)), "q_proj", "saturation")

    def test_ggmls_quantiser_is_replayed_where_it_is_named(self):
        run = replace(
            PLAIN,
            dtype="f32",
            kernels=with_inputs("q8_0"),
            declared={"matmul_input": "q8_0"},
            model=replace(MODEL, outlier=30),
        )
        self.assert_all_pass({"quantised": run, "skipped": replace(run, bug=Kernels)})
        self.assert_named(replace(run, bug=with_inputs("q8_0", factor=1.02)), "q_proj", "scale", "1.02")


def across_rows(codes, order):
    return codes.reshape(-1, 8, codes.shape[1])[:, order].reshape(codes.shape)


class QuantisedWeights(Quantised):
    def test_an_engine_may_dequantise_in_16_bits(self):
        outliers = replace(MODEL, outlier=30)
        runs = {
            "mlx": replace(PLAIN, repack=as_mlx("bf16"), model=outliers),
            "gptq": replace(PLAIN, repack=in_4_bits("gptq")),
        }
        runs["awq"] = replace(PLAIN, repack=in_4_bits("awq"), dtype="f16", taps="outputs")
        self.assert_all_pass(runs)

    def test_that_allowance_does_not_hide_a_factor(self):
        class TooLarge(Kernels):
            def row_parallel_linear(self, x, weight, bias=None):
                return self.store(self.matmul(x, weight.T) * np.float32(1.02))

        self.assert_named(
            replace(PLAIN, repack=as_mlx("bf16"), bug=TooLarge, declared={"weights": None}),
            "mixer_out",
            "scale",
        )

    def test_random_right_engines_pass(self):
        def run_of(seed):
            draw = random.Random(seed)
            dtype = draw.choice(["bf16", "bf16", "f16"])
            return Run(
                replace(
                    MODEL,
                    seed=seed,
                    family=draw.choice(["llama", "qwen3"]),
                    outlier=draw.choice([1, 30, 300]),
                ),
                dtype,
                draw.choice([(), ("unfused",), ("fused-residual", "tensor-cores")]),
                make_steps(draw.choice(PROMPTS[:3]), (draw.choice([5, 33, 66]), 1, 1), seed),
                draw.choice(["all", "all", "outputs"]),
                repack=draw.choice([as_mlx(dtype), as_mlx("f32"), in_4_bits("awq"), in_4_bits("gptq")]),
                declared=draw.choice([{}, {"weights": None}]),
            )

        self.assert_all_pass({f"seed {seed}": run_of(seed) for seed in range(200 if FULL else 3)})

    def test_wrong_unpacking_is_named(self):
        bugs = [
            ("gptq", lambda m: replace(m, zero=m.zero - 1), "zero_point"),
            ("gptq", lambda m: replace(m, group=np.sort(m.group)), "layout"),
            (
                "awq",
                lambda m: replace(
                    m, code=across_rows(m.code, AWQ_ORDER), zero=across_rows(m.zero, AWQ_ORDER)
                ),
                "layout",
            ),
            ("awq", lambda m: replace(m, scale=np.roll(m.scale, 1, 1)), "block_scale"),
        ]
        cases = list(itertools.product(bugs, ["all", "outputs"]))
        for (method, misread, cause), taps in cases if FULL else [*cases[::2], cases[1]]:
            with self.subTest(method, cause=cause, taps=taps):
                run = replace(PLAIN, repack=in_4_bits(method, misread), taps=taps, dtype="f16")
                self.assert_named(run, "q_proj" if taps == "all" else "output", cause)

    def test_other_weights_are_told_from_a_bug(self):
        noise = np.random.RandomState(0)

        def source_of_the_mlx_folder(source):
            return source, as_mlx("f32")(source)[1]

        def q4_0(name, x):
            return quantise("q4_0", x).values("f32").reshape(x.shape) if "proj" in name else x

        for repack, words in [
            (changed(q4_0), "quantised as q4_0"),
            (
                changed(lambda _, x: x + 0.1 * x.std() * noise.standard_normal(x.shape)),
                "the embedding is off",
            ),
            (changed(lambda _, x: x.std() * noise.standard_normal(x.shape)), "the embedding is off"),
            (source_of_the_mlx_folder, "the embedding is off"),
        ]:
            with self.subTest(words):
                first = self.check(replace(PLAIN, repack=repack))["first"]
                assert first["cause"] == "wrong_weight", first["message"]
                assert words in first["message"], first["message"]

        # A kernel that errs in every product looks the same as projections that were changed.
        def scrambled(name, x):
            return x + 0.1 * x.std() * noise.standard_normal(x.shape) if "proj" in name else x

        first = self.first_divergence(replace(PLAIN, repack=changed(scrambled)), "q_proj")
        assert (first["cause"], first["candidates"]) == ("unexplained", ["wrong_weight"]), first["message"]

    def test_taps_in_the_wrong_order_are_not_other_weights(self):
        with tempfile.TemporaryDirectory() as folder:
            model = replace(PLAIN, steps=PLAIN.steps[:1]).write(Path(folder))
            file = Path(folder) / "dump/0.safetensors"
            kept = {
                name: x[::-1]
                for name, x in read_safetensors(file).items()
                if name.endswith(("embed", "output", "logits"))
            }
            write_safetensors(file, kept, "f32")
            first = check_dump(PROGRAM, model, file.parent)["first"]
        assert (first["stage"], first["cause"]) == ("embed", "wrong_row"), first["message"]
