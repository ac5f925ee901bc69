import json

import pytest
from numpy_engine import Generating

import firstdiff
from firstdiff import InputError

WAYS = ("prefill", "pieces", "decode")


class Idle:
    """It computes nothing, so a scenario of any length is recorded at once."""

    def __init__(self, config):
        pass

    def eval(self, seq, tokens, tap):
        pass


def pieces(model, scenario, tmp_path):
    """The first position and the end of each step."""
    trace = firstdiff.record(model, Idle, scenario=scenario, out=tmp_path / f"{scenario}.h5")
    spans = [(0, 0)]
    for event in trace.events:
        spans.append((spans[-1][1], spans[-1][1] + len(event["tokens"])))
    return spans[1:]


def way_across(spans, edge):
    if any(first < edge < end for first, end in spans):
        return "prefill"
    around = {end - first for first, end in spans if edge in (first, end)}
    return "decode" if around == {1} else "pieces" if 1 not in around else "from a piece to decode"


def with_settings(tmp_path, preset, **settings):
    folder = firstdiff.make_model(preset, tmp_path / "model")
    config = folder / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | settings))
    return folder


def reasons(model, scenario):
    return {s.name: s.reason for s in firstdiff.run(model, Idle, scenario=scenario).scenarios}


def test_the_sets_nest_and_leave_the_short_one_alone():
    short, long, longest = (set(firstdiff.scenarios(name)) for name in ("all", "long", "longest"))
    assert short == set(firstdiff.scenarios())
    assert not short & longest
    assert longest - long == {"past-8192", "past-32768", "past-65536"}
    assert long < longest
    with pytest.raises(InputError, match="there are all, long, longest"):
        firstdiff.scenarios("longer")


def test_record_takes_no_set(tmp_path):
    with pytest.raises(InputError, match="takes one scenario"):
        firstdiff.record("tiny:qwen2", Idle, scenario="long", out=tmp_path / "t.h5")


LLAMA3 = {"rope_type": "llama3", "factor": 8, "low_freq_factor": 1, "high_freq_factor": 4}
YARN = {"rope_type": "yarn", "factor": 4}


@pytest.mark.parametrize(
    ("kind", "preset", "settings", "edges"),
    [
        ("blocks", "tiny:qwen2", {}, [16, 32, 64, 128, 256, 512, 1024, 2048]),
        ("window", "tiny:mistral", {"sliding_window": 700}, [700, 1400]),
        ("window", "tiny:llama4", {"attention_chunk_size": 8192}, [8192]),
        ("context", "tiny:llama4", {"floor_scale": 3000}, [3000]),
        ("context", "tiny:phi3", {}, [32]),
        ("context", "tiny:llama:dynamic", {}, [16]),
        ("context", "tiny:qwen2", {"rope_parameters": YARN, "original_max_position_embeddings": 900}, [900]),
        ("context", "tiny:qwen2", {"rope_parameters": LLAMA3, "original_max_position_embeddings": 70}, [70]),
    ],
)
def test_each_edge_is_crossed_in_each_way(tmp_path, kind, preset, settings, edges):
    model = with_settings(tmp_path, preset, **settings)
    for way in WAYS:
        spans = pieces(model, f"{kind}-{way}", tmp_path)
        assert [way_across(spans, edge) for edge in edges] == [way] * len(edges)
        assert edges[-1] + 16 < spans[-1][1] < edges[-1] + 300


def test_a_named_scenario_may_pass_the_stated_context(tmp_path):
    spans = pieces("tiny:qwen2", "past-65536", tmp_path)
    assert [way_across(spans, edge) for edge in (32768, 65504, 65536)] == list(WAYS)


def test_a_set_skips_what_does_not_suit_the_model(tmp_path):
    model = with_settings(tmp_path, "tiny:mistral", sliding_window=6000)
    said = reasons(model, "long")
    assert said["context-decode"] == "the model states no original context"
    assert said["window-pieces"] == "it has 6266 tokens on this model; name it, or use the set longest"


def test_an_engine_is_never_asked_for_more_than_the_stated_context(tmp_path):
    class Limited(Generating):
        def __init__(self, config):
            assert config.context < 400
            super().__init__(config)

    model = with_settings(tmp_path, "tiny:qwen2", max_position_embeddings=400)
    for _ in range(2):  # The second result replaces the first.
        report = firstdiff.run(model, Limited, scenario="longest", require_all=True, out=tmp_path / "out")
    report.assert_passed()
    ran = {s.name for s in report.scenarios if s.verdict == "pass"}
    assert ran == {"one-token", *(f"blocks-{way}" for way in WAYS)}
    assert report.scenarios[-1].reason.startswith("its 65545 tokens do not fit the model's context of 400")
