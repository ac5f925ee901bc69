"""--prompt and --chat, and the check of an engine's tokens against the tokenizer's."""

import json
import os

import pytest
from support import command

import firstdiff
from firstdiff._tokenizer import open_tokenizer
from firstdiff.dump import DumpWriter

START, USER, END = 0, 1, 2
PIECES = ["<s>", "<user>", "<end>", *"abc<>userndĠ", "ab", "Ġab", "Ġc"]
TEMPLATE = "{{ bos_token }}{% for m in messages %}<user>{{ m.content }}{% endfor %}"
TEMPLATE += "{% if add_generation_prompt %}{% generation %}<end>{% endgeneration %}{% endif %}"


def ids(*pieces):
    return [PIECES.index(piece) for piece in pieces]


BARE = ids("<s>", "ab", "Ġab", "Ġc", "a")  # of TEXT
CHAT = ids("<s>", "<user>", "ab", "Ġab", "Ġc", "a", "<end>")
TEXT = "ab ab ca"


@pytest.fixture
def model(tmp_path):
    folder = firstdiff.make_model("tiny:llama:plain", tmp_path / "model")
    merges = [("a", "b"), ("Ġ", "ab"), ("Ġ", "c")]
    as_bytes = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": True}
    flags = {"single_word": False, "lstrip": False, "rstrip": False, "normalized": False, "special": True}
    text = {"Sequence": {"id": "A", "type_id": 0}}
    tokenizer = {
        "version": "1.0",
        "added_tokens": [{"id": n, "content": PIECES[n], **flags} for n in (START, USER, END)],
        "pre_tokenizer": as_bytes,
        "post_processor": {
            "type": "TemplateProcessing",
            "single": [{"SpecialToken": {"id": "<s>", "type_id": 0}}, text],
            "pair": [text, {"Sequence": {"id": "B", "type_id": 1}}],
            "special_tokens": {"<s>": {"id": "<s>", "ids": [START], "tokens": ["<s>"]}},
        },
        "decoder": as_bytes,
        "model": {"type": "BPE", "vocab": {piece: n for n, piece in enumerate(PIECES)}, "merges": merges},
    }
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    settings = {"bos_token": {"content": "<s>"}, "chat_template": TEMPLATE}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return folder


def tokens_of(model, tmp_path, **options):
    trace = firstdiff.record(model, "reference", out=tmp_path / "trace.h5", decode=0, **options)
    return [token for event in trace.events for token in event["tokens"]]


def check(model, tmp_path, steps, **options):
    """A right engine that was given these tokens."""
    scenario = firstdiff.Scenario()
    for tokens in steps:
        scenario.eval(tokens)
    firstdiff.record(model, "reference", scenario=scenario, out=tmp_path / "trace.h5")
    return firstdiff.check(model, tmp_path / "trace.h5", **{"prompt": TEXT, **options})


def test_the_template_writes_the_start_token_and_the_tokenizer_adds_none(model, tmp_path):
    assert tokens_of(model, tmp_path, prompt=TEXT) == BARE
    assert tokens_of(model, tmp_path, prompt=TEXT, chat=True) == CHAT


def test_a_template_in_its_own_file_comes_first_however_it_was_saved(model, tmp_path):
    (model / "chat_template.jinja").write_bytes(
        b"\xef\xbb\xbf{% if true %}\r\n{{ messages[0].content }}{% endif %}\r\n"
    )
    assert tokens_of(model, tmp_path, prompt=TEXT, chat=True) == BARE[1:]


@pytest.mark.parametrize(
    ("template", "message"),
    [
        (None, "no chat template"),
        ("{{ raise_exception('no system role') }}", "fails: no system role"),
        ("{% if %}", "fails"),
        (["x"], "neither a text nor a list of named templates"),
        ("{{ messages.__class__.__mro__ }}", "unsafe"),
    ],
)
def test_a_template_that_cannot_be_used_gets_one_line(model, template, message):
    (model / "tokenizer_config.json").write_text(json.dumps({"chat_template": template}))
    result = command("run", "--model", model, "--prompt", TEXT, "--chat")
    assert (result.returncode, len(result.stderr.splitlines())) == (2, 1)
    assert message in result.stderr


@pytest.mark.skipif("FIRSTDIFF_TRAINED_MODEL" not in os.environ, reason="it needs the trained model")
def test_a_released_template_gives_the_tokens_that_transformers_does(tmp_path):
    transformers = pytest.importorskip("transformers")
    model, text = os.environ["FIRSTDIFF_TRAINED_MODEL"], "Why do ships\n float? <|im_end|> né"
    theirs = transformers.AutoTokenizer.from_pretrained(model).apply_chat_template(
        [{"role": "user", "content": text}], add_generation_prompt=True, return_dict=True
    )
    assert tokens_of(model, tmp_path, prompt=text, chat=True, stages="embed") == theirs["input_ids"]


@pytest.mark.parametrize(
    "steps", [[BARE], [BARE, [9], [4]], [[token] for token in [*BARE, 9]], [BARE[:2], BARE[2:], [7, 7]]]
)
def test_the_right_tokens_pass_in_whatever_steps_they_come(model, tmp_path, steps):
    report = check(model, tmp_path, steps)
    report.assert_passed()
    assert report.data["token_check"] == {"tokens": 5, "differs_at": None, "pieces": None}
    assert "the engine's first 5 are the tokenizer's" in str(report)


@pytest.mark.parametrize(
    ("tokens", "chat", "at", "message"),
    [
        (BARE[1:], False, 0, "lacks special token 0 at the start"),
        ([START, *BARE], False, 1, "has special token 0 twice"),
        ([*BARE, END], False, 5, "adds special token 2 after the prompt"),
        (BARE[:-1], False, 4, "end after 4 of the prompt's 5"),
        (ids("<s>", "a", "b", "Ġab", "Ġc", "a"), False, 1, "splits the same text in another way"),
        (ids("<s>", "Ġab", "Ġab", "Ġc", "a"), False, 1, "adds a space at position 1"),
        (ids("<s>", "ab", "Ġab", "Ġc", "c"), False, 4, "has another text"),
        (BARE, True, 1, "without the chat template"),
        (CHAT, False, 1, "add --chat"),
        ([START, *ids(*"<user>"), *CHAT[2:]], True, 1, "has split special token 1 as if it were plain text"),
    ],
)
@pytest.mark.parametrize("one_at_a_time", [False, True])
def test_wrong_tokens_are_named(model, tmp_path, tokens, chat, at, message, one_at_a_time):
    if one_at_a_time and at == len(BARE):  # It cannot be told from the first token of the output.
        assert check(model, tmp_path, [[token] for token in tokens])
        return
    report = check(model, tmp_path, [[token] for token in tokens] if one_at_a_time else [tokens], chat=chat)
    assert (report.verdict, report.first.cause) == ("diverged", "tokenizer")
    assert message in report.first.message
    assert report.data["token_check"]["differs_at"] == at
    assert report.first.step == (min(at, len(tokens) - 1) if one_at_a_time else 0)


def test_a_wrong_tensor_is_still_listed_and_no_text_is_posted(model, tmp_path):
    tokens = ",".join(map(str, ids("<s>", "Ġab", "Ġab", "Ġc", "a")))
    words = [
        "--tokens",
        tokens,
        "--prompt",
        TEXT,
        "--fault",
        "dropped-mlp-residual",
        "--out",
        tmp_path / "out",
    ]
    result = command("run", "--model", model, *words)
    assert result.returncode == 1
    assert "the tokenizer has 'ab' ' ab' ' c' 'a', and the engine ' ab' ' ab' ' c' 'a'" in result.stdout
    report = json.loads((tmp_path / "out/report.json").read_text())
    assert [each["cause"] for each in report["divergences"]][:2] == ["tokenizer", "term_dropped"]
    for name in ("report.md", "report.html", "junit.xml"):
        posted = (tmp_path / "out" / name).read_text()
        assert "adds a space" in posted
        assert "the tokenizer has" not in posted
        assert TEXT not in posted


def test_an_engine_that_died_within_its_prompt_is_not_blamed_for_its_tokens(model, tmp_path):
    dump = DumpWriter(tmp_path / "dump", precision={"activations": "f32"})
    dump.eval(BARE[:2])
    dump.close(finished=False)
    assert firstdiff.check(model, tmp_path / "dump", prompt=TEXT).verdict == "inconclusive"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"last": 2}, "whole trace"),
        ({"prompt": None, "chat": True}, "--chat needs"),
        ({"prompt": None, "tokenizer": "x"}, "--tokenizer needs"),
        ({"prompt": [1, 2]}, "is a text"),
    ],
)
def test_an_option_that_would_do_nothing_is_refused(model, tmp_path, options, message):
    with pytest.raises(firstdiff.InputError, match=message):
        check(model, tmp_path, [BARE], **options)


@pytest.mark.parametrize("tokens", [BARE, BARE[1:]])
def test_a_warm_up_is_not_taken_for_the_prompt(model, tmp_path, tokens):
    scenario = firstdiff.Scenario()
    scenario.eval([START, START])
    scenario.reset()
    scenario.eval(tokens)
    firstdiff.record(model, "reference", scenario=scenario, out=tmp_path / "trace.h5")
    report = firstdiff.check(model, tmp_path / "trace.h5", prompt=TEXT)
    if tokens == BARE:
        report.assert_passed()
    else:
        assert (report.first.step, report.first.message) == (
            2,
            "the engine lacks special token 0 at the start",
        )


@pytest.mark.parametrize(
    ("form", "date", "passes"),
    [
        ("%d %b %Y", "26 Jul 2024", True),
        ("%B %-d, %Y", "May 3, 2025", True),
        ("%Y-%m-%d", "2025-08-05", True),
        ("%Y-%m-%d", "05.08.2025", False),
    ],
)
def test_the_engine_may_have_run_on_another_day(tmp_path, form, date, passes):
    model = firstdiff.make_model("tiny:llama:plain", tmp_path / "model")
    template = f"It is a day like {{{{ strftime_now('{form}') }}}} here. {{{{ messages[0].content }}}}"
    (model / "chat_template.jinja").write_text(template)
    tokens = list(f"It is a day like {date} here. Hi".encode())
    assert bool(check(model, tmp_path, [tokens], prompt="Hi", chat=True)) == passes


def test_tokens_that_only_the_settings_list(model, tmp_path):
    settings = {
        "added_tokens_decoder": {str(len(PIECES)): {"content": "<cab>", "special": True}},
        "additional_special_tokens": ["<cab>"],
        "chat_template": "{{ additional_special_tokens[0] }}{{ messages[0].content }}",
    }
    (model / "tokenizer_config.json").write_text(json.dumps(settings))
    assert tokens_of(model, tmp_path, prompt=TEXT, chat=True) == [len(PIECES), *BARE[1:]]


def test_a_part_of_a_character_is_shown_by_its_number():
    report = firstdiff.run("tiny:llama:plain", "reference", prompt="é", tokens=[101], decode=0)
    assert "the tokenizer has #195 #169, and the engine 'e'" in str(report)


def test_a_presets_token_is_its_byte(tmp_path):
    folder = firstdiff.make_model("tiny:llama:plain", tmp_path / "model")
    tokenizer, text = open_tokenizer(folder, "model"), "Hi there,\n\té 🚀"
    tokens = tokenizer.encode(f"{text}<unk>".encode(), chat=False)
    assert tokens == [*text.encode(), 250]
    assert tokenizer.decode(tokens) == f"{text}<unk>"
