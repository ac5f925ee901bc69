"""Dumps of several ranks, which are cut from one engine's trace. test_real_ranks.py has real ones."""

import json
import shutil

import numpy as np
import pytest
from redumped import edited, recorded, stage_of, write
from support import place

import firstdiff

SPLIT = {"q_proj", "k_proj", "v_proj", "q_norm", "k_norm", "q_rope", "k_rope", "k_cache", "v_cache", "attn"}
SPLIT |= {"attn_gated", "z_proj", "b_proj", "a_proj", "dt_proj", "scan", "scan_gated", "logits"}
SPLIT |= {"mlp_gate", "mlp_up", "mlp_act"}
CONVOLVED = {"qkv_proj", "conv_in", "conv", "conv_state"}


def part(x, axis, rank, size):
    parts = min(size, x.shape[axis])
    return np.array_split(x, parts, axis)[rank * parts // size]


def share(tensors, name, x, rank, size):
    """As vLLM deals a tensor out."""
    layer, _, stage = name.rpartition(".")
    if stage == "recurrent_state":
        return part(x, 0, rank, size)
    if stage not in CONVOLVED:
        return part(x, 1, rank, size) if stage in SPLIT else x
    heads, key_size, value_size = tensors[f"{layer}.recurrent_state"].shape
    values = heads * value_size
    keys = (x.shape[1] - values) // 2
    sections = [(keys, key_size), (keys, key_size), (values, value_size)]
    pieces = []
    for width, unit in sections if f"{layer}.qkv_proj" in tensors else sections[::-1]:
        pieces.append(part(x[:, :width].reshape(len(x), -1, unit), 1, rank, size).reshape(len(x), -1))
        x = x[:, width:]
    return np.concatenate(pieces, 1)


def shares(steps, size):
    return [[{n: share(t, n, x, rank, size) for n, x in t.items()} for t in steps] for rank in range(size)]


def write_ranks(folder, ranks, declared=True, **options):
    def which(rank):
        return {"rank": {"tp": rank, "tp_size": len(ranks)}} if declared else {}

    return [write(folder / f"rank{r}", steps, **which(r), **options) for r, steps in enumerate(ranks)]


def doubled(x):
    x *= 2


def to_bf16(x):
    bits = np.ascontiguousarray(x, np.float32).view(np.uint32)
    return ((bits + 0x7FFF + (bits >> 16 & 1)) & 0xFFFF0000).view(np.float32)


@pytest.mark.parametrize(
    ("model", "size", "name"),
    [
        ("tiny:llama", 2, "layers.1.k_cache"),
        ("tiny:llama", 4, "layers.1.k_cache"),  # each KV head is on two ranks
        ("tiny:llama", 4, "logits"),
        ("tiny:mistral", 2, "layers.2.v_cache"),
        ("tiny:qwen3_5", 2, "layers.2.conv"),
        ("tiny:qwen3_5", 2, "layers.2.recurrent_state"),
        ("tiny:granitemoehybrid", 4, "layers.1.conv_state"),  # each group's B and C are on two ranks
        ("tiny:deepseek_v3", 2, "layers.1.latent_cache"),  # which every rank has whole
    ],
)
def test_shapes_show_the_split_and_the_wrong_rank_is_named(tmp_path, model, size, name):
    steps = recorded(model)
    ranks = shares(steps, size)
    report = firstdiff.check(model, write_ranks(tmp_path, ranks, declared=False))
    report.assert_passed()
    assert report.compared == sum(map(len, steps))
    assert report.data["engine"]["ranks"] == {"tp_size": size, "pp_size": 1}
    for rank in (0, size - 1):
        wrong = [edited(each, 1, name, doubled) if r == rank else each for r, each in enumerate(ranks)]
        first = firstdiff.check(model, write_ranks(tmp_path, wrong)).first
        assert (first.step, first.stage, first.ranks) == (1, stage_of(name), [rank])


def test_flat_tensors_last_rows_and_padded_logits_are_joined(tmp_path):
    ranks = shares(recorded("tiny:llama"), 2)
    for rank, steps in enumerate(ranks):
        for tensors, whole in zip(steps, recorded("tiny:llama"), strict=True):
            tensors["logits"] = np.pad(whole["logits"], [(0, 0), (0, 64)], constant_values=np.nan)[
                :, rank * 160 :
            ][:, :160]
    for change in (
        lambda n, x: x if n == "logits" else x.ravel(),
        lambda n, x: x if "cache" in n else x[-1:],
    ):
        firstdiff.check("tiny:llama", write_ranks(tmp_path, ranks, change=change)).assert_passed()


def test_a_layout_is_found_on_each_rank(tmp_path):
    def change(name, x):
        return x.transpose(2, 1, 0).ravel() if name.endswith("v_cache") else x

    write_ranks(tmp_path, shares(recorded("tiny:llama"), 2), change=change)
    first = firstdiff.check("tiny:llama", tmp_path).first
    assert (first.cause, first.ranks) == ("layout", [])
    (tmp_path / "mapping.json").write_text(json.dumps(first.mapping))
    firstdiff.check("tiny:llama", tmp_path).assert_passed()
    firstdiff.check("tiny:llama", [tmp_path / "rank0", tmp_path / "rank1"]).assert_passed()


def test_a_replica_that_differs_within_noise_is_outvoted(tmp_path):
    def nudge(x):
        x[0, 0] = np.nextafter(x[0, 0], np.float32(np.inf))

    ranks = shares(recorded("tiny:llama"), 4)
    ranks[0] = edited(ranks[0], 1, "layers.2.mlp_norm", nudge)
    report = firstdiff.check("tiny:llama", write_ranks(tmp_path, ranks))
    assert (place(report)[:3], report.first.ranks) == ((1, 2, "mlp_norm"), [0])
    assert "1 of its 64 values differ" in report.first.message
    firstdiff.check("tiny:llama", tmp_path, mapping={"replicas": "close"}).assert_passed()
    ranks[3] = edited(ranks[3], 2, "layers.3.mixer_norm", doubled)
    report = firstdiff.check("tiny:llama", write_ranks(tmp_path, ranks), mapping={"replicas": "close"})
    assert (place(report)[:3], report.first.ranks) == ((2, 3, "mixer_norm"), [3])


def test_a_replica_is_judged_in_rows_that_only_its_rank_has(tmp_path):
    ranks = shares(recorded("tiny:llama"), 2)
    ranks[0] = [t | {"layers.1.mlp_norm": t["layers.1.mlp_norm"][-1:]} for t in ranks[0]]
    ranks[1] = edited(ranks[1], 0, "layers.1.mlp_norm", lambda x: doubled(x[0]))
    report = firstdiff.check("tiny:llama", write_ranks(tmp_path, ranks))
    assert (place(report)[:3], report.first.ranks) == ((0, 1, "mlp_norm"), [1])


def test_partial_sums_that_cancel_raise_no_alarm_in_bf16(tmp_path):
    """Each term is rounded, and is far larger than the sum. The same error in a whole tensor diverges."""
    random = np.random.default_rng(0)
    ranks = shares(recorded("tiny:llama", "bf16"), 4)
    summed = [dict(tensors) for tensors in recorded("tiny:llama", "bf16")]
    for step, tensors in enumerate(summed):
        for name in [name for name in tensors if name.endswith(("mixer_out", "mlp_out"))]:
            terms = random.normal(0, 16 * tensors[name].std(), (4, *tensors[name].shape))
            terms = to_bf16(terms - terms.mean(0) + tensors[name] / 4)
            tensors[name] = terms.sum(0)
            for steps, term in zip(ranks, terms, strict=True):
                steps[step][name] = term
    sums = {"ranks": {"mixer_out": "sum", "mlp_out": "sum"}}
    firstdiff.check(
        "tiny:llama", write_ranks(tmp_path, ranks, precision="bf16"), mapping=sums
    ).assert_passed()
    assert firstdiff.check("tiny:llama", write(tmp_path / "one", summed, precision="bf16")).first


def test_the_rank_with_the_wrong_experts_is_named(tmp_path):
    """With one expert for each token, a token's whole sum is on the rank that has its expert."""
    model, name = "tiny:llama4", "layers.1.experts_out"
    steps = recorded(model)
    ranks = [
        [
            t | {name: t[name] * part(t["layers.1.expert_weights"], 1, rank, 2).any(1, keepdims=True)}
            for t in steps
        ]
        for rank in range(2)
    ]
    firstdiff.check(model, write_ranks(tmp_path, ranks, mapping={"ranks": {name: "sum"}})).assert_passed()
    ranks[1] = edited(ranks[1], 0, name, doubled)
    report = firstdiff.check(model, write_ranks(tmp_path, ranks, mapping={"ranks": {name: "sum"}}))
    assert (place(report), report.first.ranks) == ((0, 1, "experts_out", "scale"), [1])


def stages_of(ranks):
    def stage(name):
        return int(name.split(".")[1]) // 2 if name.startswith("layers") else int(name != "embed")

    return [
        [{n: x for n, x in t.items() if stage(n) == pp} for t in steps] for pp in range(2) for steps in ranks
    ]


def test_stages_are_inferred_from_their_layers(tmp_path):
    ranks = stages_of(shares(recorded("tiny:llama"), 2))
    ranks[2] = edited(ranks[2], 0, "layers.3.attn", doubled)
    paths = write_ranks(tmp_path, ranks, declared=False)
    report = firstdiff.check("tiny:llama", paths)
    assert report.first.ranks == [2]
    assert "2 tensor-parallel ranks in each of 2 pipeline stages" in str(report)
    with pytest.raises(firstdiff.InputError, match="has 1 rank, and the first has 2"):
        firstdiff.check("tiny:llama", paths[:3])
    with pytest.raises(firstdiff.InputError, match="give the ranks in their order"):
        firstdiff.check("tiny:llama", paths[::-1])


def test_a_bug_between_taps_may_be_in_either_stage(tmp_path):
    steps = edited(recorded("tiny:llama"), 0, "layers.3.output", doubled)
    kept = ("layers.0.output", "layers.3.output", "logits")
    write_ranks(tmp_path, stages_of([steps]), False, change=lambda n, x: x if n in kept else None)
    assert firstdiff.check("tiny:llama", tmp_path).first.ranks == [0, 1]


def test_trace_files_are_ranks_too(tmp_path):
    def record(name, layers, **options):
        firstdiff.record("tiny:llama", "cuda-sim", out=tmp_path / name, layers=layers, decode=1, **options)
        return tmp_path / name

    first, second = record("0.h5", "0-1"), record("1.h5", "2-3")
    firstdiff.check("tiny:llama", [first, second]).assert_passed()
    with pytest.raises(firstdiff.InputError, match=r"differs from .* in step 0"):
        firstdiff.check("tiny:llama", [first, record("other.h5", "2-3", seed=1)])


def test_a_rank_that_stopped_leaves_the_run_inconclusive(tmp_path):
    ranks = shares(recorded("tiny:llama"), 2)
    ranks[1] = [ranks[1][0], {name: x for name, x in ranks[1][1].items() if name.startswith("layers.0")}]
    paths = write_ranks(tmp_path, ranks)
    with pytest.raises(firstdiff.InputError, match="its number of steps"):
        firstdiff.check("tiny:llama", paths)
    amend(paths[1], unfinished=True)
    assert "partial" in firstdiff.check("tiny:llama", paths).reason


def amend(folder, **keys):
    manifest = json.loads((folder / "manifest.json").read_text()) | keys
    (folder / "manifest.json").write_text(json.dumps({k: v for k, v in manifest.items() if v is not None}))


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"rank": {"tp": 0, "tp_size": 2}}, "it says that it is rank 0, and so does"),
        ({"rank": {"tp": 1, "tp_size": 4}}, "it has tp_size 4 and pp_size 1, but"),
        ({"rank": {"tp": 2, "tp_size": 2}}, '"tp" counts from 0 and must be under "tp_size"'),
        ({"rank": {"tp": 1}}, 'give both "tp" and "tp_size"'),
        ({"rank": None}, 'does not say which "rank" it is'),
        ({"precision": {"activations": "bf16"}}, "in its precision"),
        ({"steps": [{"op": "eval", "tokens": [1] * n} for n in (10, 1, 2)]}, "in step 0"),
    ],
)
def test_ranks_that_do_not_match_are_refused(tmp_path, keys, message):
    paths = write_ranks(tmp_path, shares(recorded("tiny:llama"), 2))
    amend(paths[1], **keys)
    with pytest.raises(firstdiff.InputError) as error:
        firstdiff.check("tiny:llama", paths)
    assert message in str(error.value)
    assert str(error.value).startswith(str(paths[1]))


def test_missing_and_repeated_ranks_are_refused(tmp_path):
    def refusal(paths):
        with pytest.raises(firstdiff.InputError) as error:
            firstdiff.check("tiny:llama", paths)
        return str(error.value)

    ranks = shares(recorded("tiny:llama"), 4)
    paths = write_ranks(tmp_path, ranks)
    assert "one of 4 ranks, and rank 1 (tp 1, pp 0) is missing" in refusal(paths[0])
    assert "rank 2 (tp 2, pp 0) is missing" in refusal([*paths[:2], paths[3]])
    assert "this rank is given twice" in refusal([*paths, paths[1]])
    assert "no trace was given" in refusal([])
    (paths[2] / "mapping.json").write_text('{"ranks": {"mlp_out": "sum"}}')
    assert "the layout that its mapping declares" in refusal(paths)
    shutil.rmtree(paths[2])

    del ranks[2][1]["layers.3.attn"]
    paths = write_ranks(tmp_path, ranks, declared=False)
    assert "step 1: rank 2 lacks its part of layers.3.attn" in refusal(paths)
    assert "is a rank missing" in refusal(paths[:2])
    write(paths[3], [{}, {}, {}])
    assert "this rank has no tensors" in refusal(paths)


def test_no_rank_in_a_folder_is_passed_over(tmp_path):
    steps = recorded("tiny:llama")
    write_ranks(tmp_path / "both", shares(steps, 2))
    write(tmp_path / "both", steps)
    with pytest.raises(firstdiff.InputError, match="a dump itself, and also holds the dump of a rank, rank0"):
        firstdiff.check("tiny:llama", tmp_path / "both")

    paths = write_ranks(tmp_path / "dead", [steps, steps], declared=False)
    (paths[1] / "manifest.json").unlink()
    with pytest.raises(firstdiff.InputError, match="rank1: it has tensors and no manifest"):
        firstdiff.check("tiny:llama", tmp_path / "dead")
