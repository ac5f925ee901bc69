"""The tokenizers that are built from GGUF files, beside llama.cpp's. .ci/llama-cpp-python runs these."""

import io
import random

import gguf
import pytest
import sentencepiece
from llama_cpp import Llama

import firstdiff
from firstdiff._gguf_tokenizer import SPLITS
from firstdiff._tokenizer import open_tokenizer

SPECIAL = ["<unk>", "<s>", "</s>", "<|user|>"]
WORDS = "the The THE ships float floated it's IT'S we'll don't camelCase HTTPServer x_1 "
WORDS += "é été naïve Привет 你好 の 🙂 e\u0301 1 42 1234 1234567 . , ... ?! / ( ) $ + = - ' \" `a"
PARTS = WORDS.split()
PARTS += [" "] * 12 + ["  ", "   ", "\n", "\n\n", "\r\n", "\t", " \n"]


def texts(seed, count, parts=PARTS):
    draw = random.Random(seed)
    return ["".join(draw.choices(parts, k=draw.randint(1, 14))) for _ in range(count)]


def write(path, model, tokens, special=SPECIAL, name="test", **keys):
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_name(name)
    writer.add_tokenizer_model(model)
    writer.add_token_list(tokens)
    types = [3 if each in special else 6 if each.startswith("<0x") else 1 for each in tokens]
    writer.add_token_types(types)
    writer.add_bos_token_id(1)
    writer.add_eos_token_id(2)
    for key, value in keys.items():
        getattr(writer, f"add_{key}")(value)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()
    return path


def require_agreement(path, parts=(*PARTS, *SPECIAL[1:])):
    ours, theirs = open_tokenizer(path, "model"), Llama(str(path), vocab_only=True, verbose=False)
    for text in texts(1, 300, parts):
        assert ours.encode(text.encode(), chat=False) == theirs.tokenize(text.encode(), special=True), repr(
            text
        )
    return ours


def train(sentences, **options):
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=sentences,
        model_writer=model,
        model_type="bpe",
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        minloglevel=2,
        **options,
    )
    return sentencepiece.SentencePieceProcessor(model_proto=model.getvalue())


@pytest.fixture(scope="module")
def byte_pairs():
    """Its merges cross every kind of boundary, so that any other split of a text gives other tokens."""
    letters = gguf.vocab.bytes_to_unicode()
    trained = train(
        (text.encode().decode("latin-1").translate(letters) for text in texts(0, 4000)),
        vocab_size=2300,
        character_coverage=1,
        add_dummy_prefix=False,
        split_by_number=False,
        split_by_unicode_script=False,
    )
    tokens, merges = dict.fromkeys([*SPECIAL, *letters.values()]), []
    for piece in map(trained.id_to_piece, range(3, len(trained))):
        cuts = [n for n in range(1, len(piece)) if piece[:n] in tokens and piece[n:] in tokens]
        if cuts and piece != "camel":
            tokens[piece] = None
            merges.append(f"{piece[: cuts[0]]} {piece[cuts[0] :]}")
    # The last word has no merge, so only a tokenizer that takes whole words reaches it.
    return [*tokens, "camel"], merges


@pytest.fixture(scope="module")
def pieces():
    trained = train(
        iter(texts(0, 3000)),
        vocab_size=600,
        byte_fallback=True,
        control_symbols=SPECIAL[3:],
        character_coverage=0.98,
        allow_whitespace_only_pieces=True,
    )
    return [trained.id_to_piece(n) for n in range(600)], [trained.get_score(n) for n in range(600)]


@pytest.mark.parametrize("split", SPLITS)
def test_each_way_to_split_a_text(split, byte_pairs, tmp_path):
    tokens, merges = byte_pairs
    parts = [*PARTS, *SPECIAL[1:]]
    # The texts avoid what docs/prompts.md lists as llama.cpp's departures from the models' patterns.
    if split in ("tiny_aya", "cohere2moe"):
        parts = [f".{part} " if part[-1].isdigit() else part.lower() for part in parts]
    elif "Lu" in SPLITS[split][-1]:
        parts = [part for part in parts if part not in ("é", "été", "naïve", "Привет")]
    ours = require_agreement(
        write(tmp_path / "m.gguf", "gpt2", tokens, token_merges=merges, tokenizer_pre=split), parts
    )
    assert ours.decode(ours.encode("été 🙂\n".encode(), chat=False)).removeprefix("<s>") == "été 🙂\n"


@pytest.mark.parametrize(
    "keys",
    [
        {},
        {"add_space_prefix": False},
        {"add_bos_token": False, "add_eos_token": True},
        {"name": "Phi-3-mini"},
    ],
)
def test_sentencepiece(keys, pieces, tmp_path):
    tokens, scores = pieces
    special = [*SPECIAL, "<|endoftext|>"]  # which llama.cpp looks for in Phi-3
    path = write(
        tmp_path / "m.gguf", "llama", [*tokens, special[-1]], special, token_scores=[*scores, 0.0], **keys
    )
    require_agreement(path)


def test_gemma_4(pieces, tmp_path):
    tokens = list(dict.fromkeys([*pieces[0], "\n", "\n\n"]))
    merges = [
        f"{t[:n]} {t[n:]}" for t in tokens for n in range(1, len(t)) if t[:n] in tokens and t[n:] in tokens
    ]
    path = write(tmp_path / "m.gguf", "gemma4", tokens, token_merges=merges)
    require_agreement(path, [part for part in PARTS if "\n" not in part] + ["a\nb", "a\n\nb"])


def test_rwkv(tmp_path):
    words = [bytes([byte]) for byte in range(256)] + [
        part.encode() for part in sorted(set(PARTS)) if len(part.encode()) > 1
    ]
    tokens = ["<s>", *(repr(word)[2:-1] for word in words)]
    require_agreement(write(tmp_path / "m.gguf", "rwkv", tokens), [*PARTS, "\\", "ß"])


def test_the_chat_template_is_the_files_own(pieces, tmp_path):
    template = "{{ bos_token }}<|user|>{{ messages[0].content }}{{ eos_token }}"
    path = write(tmp_path / "m.gguf", "llama", pieces[0], token_scores=pieces[1], chat_template=template)
    tokenizer = open_tokenizer(path, "model")
    assert tokenizer.encode(b"the", chat=True) == [1, 3, pieces[0].index("▁the"), 2]


@pytest.mark.parametrize(
    ("model", "keys", "message"),
    [
        ("gpt2", {"tokenizer_pre": "novel", "token_merges": ["a b"]}, "splits text as 'novel'"),
        ("gpt2", {"tokenizer_pre": "qwen2", "token_merges": ["a z"]}, "damaged"),
        ("bert", {}, "of the kind 'bert'"),
    ],
)
def test_any_other_is_refused_by_name(model, keys, message, tmp_path):
    with pytest.raises(firstdiff.InputError, match=f"^model: .*{message}.*--tokenizer$"):
        open_tokenizer(write(tmp_path / "m.gguf", model, [*SPECIAL, "a", "b", "ab"], **keys), "model")
