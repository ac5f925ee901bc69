"""Models by their names on the Hugging Face Hub, which a server on the loopback stands in for."""

import hashlib
import http.server
import json
import re
import shutil
import threading
from pathlib import Path
from urllib.parse import unquote

import pytest
from support import command

import firstdiff

COMMIT = "c0ffee" + "0" * 34


class Hub(http.server.BaseHTTPRequestHandler):
    """Serves each folder OWNER/MODEL under the server's `root`, and notes what is asked for."""

    def answer(self, status, body=b"", **headers):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **headers}.items():
            self.send_header(name.replace("_", "-"), str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def do_GET(self):
        path = unquote(self.path.partition("?")[0])
        self.server.asked.append(path)
        _, name, action, revision, file = re.fullmatch(
            r"(/api/models)?/([^/]+/[^/]+)(?:/(\w+)/([^/]+))?/?(.*)", path
        ).groups()
        folder = self.server.root / name
        if not folder.is_dir():
            return self.answer(404, X_Error_Code="RepoNotFound")
        if revision not in (None, "main", COMMIT):
            return self.answer(404, X_Error_Code="RevisionNotFound")
        files = {str(f.relative_to(folder)): f.read_bytes() for f in folder.rglob("*") if f.is_file()}
        tags = {name: hashlib.sha1(data).hexdigest() for name, data in files.items()}
        if action == "resolve":
            if "gated" in name:
                return self.answer(403, X_Error_Code="GatedRepo")
            return self.answer(200, files[file], ETag=f'"{tags[file]}"', X_Repo_Commit=COMMIT)
        tree = [{"type": "file", "path": name, "size": len(files[name]), "oid": tags[name]} for name in files]
        about = {"id": name, "sha": COMMIT, "siblings": [{"rfilename": name} for name in files]}
        return self.answer(200, json.dumps(tree if action == "tree" else about).encode())

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch):
    server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), Hub)
    server.root, server.asked = tmp_path / "hub", []
    folder = firstdiff.make_model("tiny:llama:plain", server.root / "acme/llama")
    for spare in ("consolidated.safetensors", "pytorch_model.bin", "onnx/config.json"):
        (folder / spare).parent.mkdir(exist_ok=True)
        (folder / spare).write_text("not needed")
    shutil.copytree(folder, server.root / "acme/gated")
    gguf = firstdiff.make_model("tiny:lfm2:gguf", server.root / "acme/lfm2-GGUF/F32")
    (gguf / "other.gguf").write_text("not needed")
    threading.Thread(target=server.serve_forever, args=[0.01]).start()
    monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{server.server_port}")
    monkeypatch.setenv("HF_HOME", str(tmp_path / "home"))
    for name in ("HF_HUB_CACHE", "HF_HUB_OFFLINE", "HF_TOKEN", "http_proxy", "HTTP_PROXY"):
        monkeypatch.delenv(name, raising=False)
    yield server
    stop(server)


def stop(server):
    server.shutdown()
    server.server_close()


def run(model, *words):
    return command("run", "--model", model, "--engine", "reference", "--decode", 0, *words)


def downloaded(hub):
    return {path.partition(COMMIT + "/")[2] for path in hub.asked if "/resolve/" in path}


def refusal(result):
    assert (result.returncode, result.stdout, len(result.stderr.splitlines())) == (2, "", 1), result.stderr
    return result.stderr


def test_a_name_brings_only_the_files_that_are_needed_and_then_works_with_no_network(hub):
    report = json.loads(run("acme/llama", "--prompt", "hello", "--json").stdout)
    assert (report["verdict"], report["model"]["name"], report["model"]["revision"]) == (
        "pass",
        "acme/llama",
        COMMIT,
    )
    assert "--model acme/llama " in report["command"]
    tokenizer = {"tokenizer.json", "tokenizer.model", "tokenizer_config.json"}
    assert downloaded(hub) == {"config.json", "model.safetensors", *tokenizer}
    stop(hub)
    assert run("acme/llama").returncode == run(f"acme/llama@{COMMIT}").returncode == 0
    assert "not in the cache, and the Hugging Face Hub cannot be reached" in refusal(run("acme/gated"))


def test_a_gguf_file_within_a_repository(hub):
    assert run("acme/lfm2-GGUF/F32/model.gguf").returncode == 0
    assert downloaded(hub) == {"F32/model.gguf"}
    assert command("weights", "tiny:lfm2", "acme/lfm2-GGUF/F32/model.gguf").returncode == 0


def test_a_tokenizer_comes_without_its_weights(hub):
    assert run("tiny:lfm2:gguf", "--tokenizer", "acme/llama", "--prompt", "hello").returncode == 0
    assert "model.safetensors" not in downloaded(hub)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("acme/absent", "has no such model"),
        ("acme/llama@v9", "no such revision"),
        ("acme/gated", "accept its terms"),
        ("acme/lfm2-GGUF", "give acme/lfm2-GGUF/FILE.gguf"),
        ("acme/lfm2-GGUF/absent.gguf", "no such file"),
    ],
)
def test_what_cannot_be_had_gets_one_line(hub, name, message):
    line = refusal(run(name))
    assert line.startswith(f"firstdiff: {name}: ")
    assert message in line


@pytest.mark.parametrize(
    "path",
    [
        "./acme/llama",
        "/acme/llama",
        "acme/llama/absent",
        "acme/x.gguf",
        "acme/model.safetensors",
        "acme",
        "support.py/x",
    ],
)
def test_a_mistyped_path_is_not_sent_to_the_hub(hub, path):
    assert "no such folder, file or preset" in refusal(run(path))
    assert not hub.asked


def test_a_path_object_is_never_a_name(hub):
    with pytest.raises(firstdiff.InputError, match="no such folder, file or preset"):
        firstdiff.run(Path("./acme/llama"), "reference")
    assert not hub.asked


def test_shards_come_by_the_names_in_their_index(hub):
    folder = hub.root / "acme/llama"
    data = (folder / "model.safetensors").rename(folder / "out-1.safetensors").read_bytes()
    names = json.loads(data[8 : 8 + int.from_bytes(data[:8], "little")]).keys() - {"__metadata__"}
    index = {"weight_map": dict.fromkeys(names, "out-1.safetensors")}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    assert run("acme/llama").returncode == 0
    assert "consolidated.safetensors" not in downloaded(hub)


def test_what_the_cache_lacks_is_named(hub):
    assert "give acme/lfm2-GGUF/FILE.gguf" in refusal(
        run("tiny:llama", "--tokenizer", "acme/lfm2-GGUF", "--prompt", "a")
    )
    assert run("tiny:llama:plain", "--tokenizer", "acme/llama", "--prompt", "a").returncode == 0
    stop(hub)
    assert "config.json is not in the cache, and the" in refusal(run("acme/llama"))
