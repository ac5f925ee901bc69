"""The dumps of transformers' model_addition_debugger_context, and the command that imports."""

import json
import re

import pytest
from support import FULL, command, place

import firstdiff

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

PROMPT = [[5, 9, 2, 7, 1]]
FOLDERS = [name for name in firstdiff.models() if re.fullmatch(r"tiny:(?!rwkv)\w+", name)]


def load(folder, dtype=torch.bfloat16):
    from firstdiff._transformers_model import class_for

    return class_for(transformers.AutoConfig.from_pretrained(folder)).from_pretrained(folder, dtype=dtype)


def debug(model, folder, tokens, use_repr=False, do_prune_layers=False, **inputs):
    with transformers.model_addition_debugger_context(model, str(folder), do_prune_layers, use_repr):
        return model(input_ids=torch.tensor(tokens), **inputs)


def check(folder, source):
    return firstdiff.check(folder, firstdiff.import_dump("transformers", source, source.parent / "dump"))


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return firstdiff.make_model("tiny:llama", tmp_path_factory.mktemp("llama"))


@pytest.fixture
def source(tmp_path):
    return tmp_path / "source"


@pytest.mark.parametrize("preset", FOLDERS if FULL else ["tiny:qwen3_5", "tiny:gemma3", "tiny:olmo3"])
def test_a_preset_passes(preset, tmp_path, source):
    folder = firstdiff.make_model(preset, tmp_path / "model")
    debug(load(folder, torch.float32), source, PROMPT)
    report = check(folder, source)
    report.assert_passed()
    assert {"embed", "output", "final_norm", "logits"} <= {tensor.stage for tensor in report.tensors}


def test_passes_in_folders_of_their_own_continue_a_batch(llama, source):
    model = load(llama)
    cache = debug(model, source / "pass9", [[5, 9, 2], [1, 3, 4]]).past_key_values
    model.model.layers[2].mlp.act_fn.forward = torch.relu
    debug(model, source / "pass10", [[7], [8]], past_key_values=cache)
    assert place(check(llama, source)) == (1, 2, "mlp_act", "activation")


def test_a_pruned_tree_has_the_first_and_last_layers(llama, source):
    debug(load(llama), source, PROMPT, do_prune_layers=True)
    report = check(llama, source)
    report.assert_passed()
    assert {tensor.layer for tensor in report.tensors if tensor.stage == "q_proj"} == {0, 3}


def test_a_model_of_no_built_in_family_has_its_residual_stream(tmp_path, source):
    folder = firstdiff.make_model_like("gpt2", tmp_path / "model")
    debug(load(folder, torch.float32), source, PROMPT)
    report = check(folder, source)
    report.assert_passed()
    assert {tensor.stage for tensor in report.tensors} == {"embed", "output", "final_norm", "logits"}


def test_what_cannot_be_judged_is_refused(llama, source):
    model = load(llama)
    debug(model, source / "printed", PROMPT, use_repr=True)
    debug(model, source / "padded", PROMPT, attention_mask=torch.tensor([[0, 1, 1, 1, 1]]))
    debug(model, source / "late", [[7]], past_key_values=model(torch.tensor(PROMPT)).past_key_values)
    for name, message in ("printed", "use_repr=False"), ("padded", "with padding"), ("late", "at position 5"):
        with pytest.raises(firstdiff.InputError, match=f"FULL_TENSORS.json: .*{message}"):
            check(llama, source / name)


def test_a_damaged_source_is_refused_and_the_last_dump_is_kept(llama, source):
    debug(load(llama), source, PROMPT)
    check(llama, source).assert_passed()
    tree = next(source.glob("*FULL_TENSORS.json"))
    text = tree.read_text()
    for damaged, message in [
        (text[:99], "not a tree"),
        ("[]", "not a tree"),
        (text.replace('"./', '"../'), "not a file in its own folder"),
        (text.replace("norm_outputs.safe", "gone.safe"), "gone.safetensors: no such file"),
    ]:
        tree.write_text(damaged)
        with pytest.raises(firstdiff.InputError, match=message):
            check(llama, source)
    firstdiff.check(llama, source.parent / "dump").assert_passed()


def test_the_command(llama, source, tmp_path):
    debug(load(llama), source, PROMPT)
    assert command("import", "transformers", source, tmp_path / "dump").returncode == 0
    manifest = json.loads((tmp_path / "dump" / "manifest.json").read_text())
    assert (manifest["precision"]["activations"], manifest["steps"][0]["tokens"]) == ("bf16", PROMPT[0])
    refused = command("import", "onnx", source, tmp_path / "other")
    assert (refused.returncode, refused.stderr) == (
        2,
        "firstdiff: no format 'onnx' to import; there are sglang and transformers\n",
    )
