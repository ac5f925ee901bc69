import json
import re
import subprocess
from pathlib import Path

import pytest
from support import COMMAND, HERE, command, oracles
from tokenizers import Tokenizer, models, pre_tokenizers

import firstdiff

TINY = ["--model", "tiny:qwen2"]


@pytest.fixture
def model(tmp_path):
    """A checkpoint whose token n is the word "wn"."""
    folder = firstdiff.make_model("tiny:qwen2", tmp_path / "model")
    tokenizer = Tokenizer(models.WordLevel({f"w{n}": n for n in range(300)}, unk_token="w0"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.save(str(folder / "tokenizer.json"))
    return folder


def test_exit_statuses():
    assert command("run", *TINY, "--engine", "cuda-sim").returncode == 0
    assert command("run", *TINY, "--engine", "cuda-sim", "--fault", "bad-cache-offset").returncode == 1
    assert command("run", *TINY, "--engine", "numpy_engine:Minimal", "--scenario", "fork").returncode == 3
    result = command("run", *TINY, "--engine", "numpy_engine:Absent")
    assert (result.returncode, result.stdout, len(result.stderr.splitlines())) == (2, "", 1)


def test_a_report_has_the_command_with_every_option_that_bears_on_the_verdict():
    line = (
        "run --model tiny:qwen2 --engine cuda-sim --precision f32 --tokens 5,9 --decode 1 --seed 3 "
        "--fault bad-cache-offset:2 --convention l2-norm-floor --no-conventions --timeout 99.5 --max-kl 0.5 "
        "--require-all --layers 0,2-3 --stages output,logits --states-every 2"
    )
    assert json.loads(command(*line.split(), "--json").stdout)["command"] == f"firstdiff {line}"


def test_version_and_engines():
    assert command("--version").stdout == f"firstdiff {firstdiff.__version__}\n"
    names = {item["name"] for item in json.loads(command("list", "engines", "--json").stdout)["engines"]}
    assert {"cuda-sim", "llama.cpp", "PLUGIN.so", "transformers", "module:Class"} <= names


def test_a_plugin_is_taken_by_its_path():
    plugin = Path(firstdiff.__file__).parent / "lib" / "reference.so"
    assert command("run", *TINY, "--engine", plugin).returncode == 0


def test_llama_cpp_runs_where_the_package_was_built_with_it():
    if not (Path(firstdiff.__file__).parent / "lib" / "llama.cpp.so").exists():
        pytest.skip("the package was built without FIRSTDIFF_LLAMA")
    result = command("run", "--model", oracles()["qwen3_gguf"] / "model.gguf", "--engine", "llama.cpp")
    assert result.returncode == 0, result.stdout + result.stderr


def test_an_engines_prints_and_traceback_go_to_stderr():
    result = command("run", *TINY, "--engine", "numpy_engine:Raising", "--json")
    assert (result.returncode, json.loads(result.stdout)["first"]["cause"]) == (1, "engine_error")
    assert "chatter" in result.stderr
    assert 'raise ZeroDivisionError("no room")' in result.stderr


def unruly(*words):
    return command("run", *TINY, "--engine", "unruly_engine:Unruly", "--json", *words)


@pytest.mark.parametrize(
    ("does", "timeout", "cause", "message"),
    [("exit", 60, "crash", "status 0"), ("crash", 60, "crash", "signal 11"), ("hang", 2, "hang", "2 s")],
)
def test_a_python_engine_that_exits_crashes_or_hangs_gets_a_verdict(does, timeout, cause, message):
    result = unruly("--engine-option", f"does={does}", "--timeout", timeout)
    first = json.loads(result.stdout)["first"]
    assert (result.returncode, first["step"], first["cause"]) == (1, 2, cause)
    assert message in first["message"]
    assert "native chatter" in result.stderr


@pytest.mark.parametrize(
    ("does", "message"),
    [("refuse", "not this model"), ("no-memory", "MemoryError"), ("adapter", "engine: unknown cache")],
)
def test_a_python_engine_that_cannot_be_tested_gets_none(does, message):
    result = unruly("--engine-option", f"does={does}")
    assert (result.returncode, result.stdout) == (2, "")
    assert message in result.stderr.splitlines()[-1]


def test_one_worker_makes_and_frees_each_engine_and_ends_as_python_does():
    result = unruly("--scenario", "repeat")
    assert json.loads(result.stdout)["verdict"] == "pass"
    # The program's own note may come between the two writes of a line of the worker's.
    said = re.sub(r"firstdiff: .*\n", "", result.stderr).splitlines()
    assert said == ["imported", "native chatter", "freed", "native chatter", "freed", "exited"]


def test_a_python_engine_may_print_after_the_reader_has_gone():
    words = [COMMAND, "run", *TINY, "--engine=unruly_engine:Unruly", "--engine-option=does=flood"]
    with subprocess.Popen(words, cwd=HERE, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        process.stderr.read(100_000)
        process.stderr.close()
        assert (b"PASS" in process.stdout.read(), process.wait()) == (True, 0)


def test_a_prompt_is_not_split_at_random(model, tmp_path):
    tokenizer = Tokenizer(models.BPE({"a": 0, "b": 1, "ab": 2}, [("a", "b")], dropout=1.0))
    tokenizer.save(str(model / "tokenizer.json"))
    out = tmp_path / "trace.h5"
    command("record", "--model", model, "--engine", "reference", "--prompt", "abab", "--out", out)
    assert firstdiff.Trace(out).events[0]["tokens"] == [2, 2]


@pytest.mark.parametrize(
    "left", [{}, {"enable_truncation": {"max_length": 2}}, {"enable_padding": {"length": 8}}]
)
def test_a_prompt_becomes_tokens_whatever_training_left_in_the_tokenizer(model, tmp_path, left):
    tokenizer = Tokenizer.from_file(str(model / "tokenizer.json"))
    for method, settings in left.items():
        getattr(tokenizer, method)(**settings)
    tokenizer.save(str(model / "tokenizer.json"))
    out = tmp_path / "trace.h5"
    result = command(
        "record", "--model", model, "--engine", "reference", "--prompt", "w5 w9 w2", "--out", out
    )
    assert result.returncode == 0, result.stderr
    assert firstdiff.Trace(out).events[0]["tokens"] == [5, 9, 2]


def test_generate_prints_text_for_text(model):
    generate = ["generate", "--engine", "numpy_engine:Generating", "--decode", 3]
    tokens = command(*generate, "--model", model, "--tokens", "5,9").stdout.strip().split(",")
    text = " ".join(f"w{token}" for token in tokens)
    assert command(*generate, "--model", model, "--prompt", "w5 w9").stdout == text + "\n"
    result = command(*generate, *TINY, "--tokenizer", model, "--prompt", "w5 w9", "--json")
    assert json.loads(result.stdout)["text"] == text


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--chat"], "--prompt"),
        (["--prompt", " "], "no tokens"),
        (["--prompt", "w299"], "outside the vocabulary"),
        (["--prompt", "w1", "--tokenizer", __file__], "not a tokenizer.json"),
        (["--prompt", "w1", "--tokenizer", "absent.json"], "no such file"),
    ],
)
def test_bad_prompts(model, words, message):
    result = command("run", "--model", model, *words)
    assert result.returncode == 2
    assert message in result.stderr


def test_a_model_without_a_tokenizer_asks_for_one():
    assert "--tokenizer" in command("run", "--model", "tiny:rwkv7", "--prompt", "hello").stderr
