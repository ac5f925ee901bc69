"""Engines for tiny:qwen2 in float32 NumPy, each with more methods than the last."""

import json

import numpy as np

import firstdiff


def read_safetensors(path):
    data = path.read_bytes()
    size = int.from_bytes(data[:8], "little")
    header, body = json.loads(data[8 : 8 + size]), data[8 + size :]
    header.pop("__metadata__", None)
    return {
        name: np.frombuffer(body[slice(*t["data_offsets"])], np.float32).reshape(t["shape"])
        for name, t in header.items()
    }


class Minimal:
    def __init__(self, config):
        self.spec = json.loads((config.model / "config.json").read_text())
        self.weights = read_safetensors(config.model / "model.safetensors")
        self.caches = {}  # by sequence, then by layer: (keys, values)

    def linear(self, name, x):
        return x @ self.weights[f"{name}.weight"].T + self.weights.get(f"{name}.bias", 0)

    def norm(self, name, x):
        mean_square = (x * x).mean(-1, keepdims=True)
        return self.weights[f"{name}.weight"] * x / np.sqrt(mean_square + self.spec["rms_norm_eps"])

    def rope(self, x, positions):
        half = x.shape[-1] // 2
        angles = positions[:, None, None] * self.spec["rope_theta"] ** (-np.arange(half) / half)
        cos, sin = np.cos(angles, dtype=np.float32), np.sin(angles, dtype=np.float32)
        a, b = x[..., :half], x[..., half:]
        return np.concatenate([a * cos - b * sin, a * sin + b * cos], -1)

    def attention(self, i, x, cache):
        name, size = f"model.layers.{i}.self_attn", self.spec["head_dim"]
        q, k, v = (self.linear(f"{name}.{p}_proj", x).reshape(len(x), -1, size) for p in "qkv")
        keys, values = cache.get(i, (k[:0], v[:0]))
        positions = len(keys) + np.arange(len(x))
        cache[i] = np.concatenate([keys, self.rope(k, positions)]), np.concatenate([values, v])
        keys, values = (each.repeat(q.shape[1] // k.shape[1], 1) for each in cache[i])
        scores = np.einsum("thd,shd->hts", self.rope(q, positions), keys) / size**0.5
        scores[:, np.arange(len(keys)) > positions[:, None]] = -np.inf
        p = np.exp(scores - scores.max(-1, keepdims=True))
        mixed = np.einsum("hts,shd->thd", p / p.sum(-1, keepdims=True), values)
        return self.linear(f"{name}.o_proj", mixed.reshape(len(x), -1))

    def mlp(self, i, x):
        gate, up = (self.linear(f"model.layers.{i}.mlp.{p}_proj", x) for p in ("gate", "up"))
        return self.linear(f"model.layers.{i}.mlp.down_proj", gate / (1 + np.exp(-gate)) * up)

    def eval(self, seq, tokens, tap):
        h = self.weights["model.embed_tokens.weight"][tokens]
        cache = self.caches.setdefault(seq, {})
        for i in range(self.spec["num_hidden_layers"]):
            h = h + self.attention(i, self.norm(f"model.layers.{i}.input_layernorm", h), cache)
            tap(f"layers.{i}.mixer_residual", h)
            out = self.mlp(i, self.norm(f"model.layers.{i}.post_attention_layernorm", h))
            tap(f"layers.{i}.mlp_out", out)
            h = h + out
            tap(f"layers.{i}.output", h)
        logits = self.linear("lm_head", self.norm("model.norm", h))
        tap("logits", logits)
        return logits


class Stateful(Minimal):
    def __init__(self, config):
        super().__init__(config)
        self.snapshots = {}

    def states(self, seq, tap):
        for i, (keys, values) in self.caches.get(seq, {}).items():
            tap(f"layers.{i}.k_cache", keys)
            tap(f"layers.{i}.v_cache", values)

    def eval_batch(self, tokens, taps):
        for seq in tokens:
            self.eval(seq, tokens[seq], taps[seq])

    def eval_padded(self, tokens, taps, padding):
        """It takes the sequences in turn, and so needs no pads."""
        self.eval_batch(tokens, taps)

    def reset(self, seq):
        self.caches[seq] = {}

    def fork(self, seq, source):
        self.caches[seq] = dict(self.caches[source])

    def save(self, seq, snapshot):
        self.snapshots[snapshot] = dict(self.caches[seq])

    def restore(self, seq, snapshot):
        self.caches[seq] = dict(self.snapshots[snapshot])

    def rollback(self, seq, count):
        self.caches[seq] = {i: (k[:-count], v[:-count]) for i, (k, v) in self.caches[seq].items()}


class Generating(Stateful):
    """Has a prefix cache of whole prompts, and reports what it does."""

    def __init__(self, config):
        super().__init__(config)
        self.prefixes = []  # (tokens, cache); the index is the snapshot's number

    def usable(self, prefix, prompt):
        return len(prefix) < len(prompt) and prompt[: len(prefix)] == prefix

    def generate(self, request):
        seq, tokens = request.seq, request.prompt
        hits = [n for n, (prefix, _) in enumerate(self.prefixes) if self.usable(prefix, tokens)]
        if hits:
            prefix, cache = self.prefixes[hits[-1]]
            self.caches[seq], tokens = dict(cache), tokens[len(prefix) :]
            request.did("restore", snapshot=hits[-1])
        else:
            self.reset(seq)
            request.did("reset")
        for count in range(request.max_tokens):
            token = self.eval(seq, tokens, request.tap)[-1].argmax()
            request.did("eval", tokens=tokens, name="decode" if count else "prefill")
            if count == 0:
                request.did("save", snapshot=len(self.prefixes))
                self.prefixes.append((request.prompt, dict(self.caches[seq])))
            yield token
            if token in request.stop:
                return
            tokens = [token]


class Opaque(Generating):
    """Its generate gives nothing but tokens."""

    def generate(self, request):
        def ignore(*args, **kwargs):
            pass

        return list(super().generate(firstdiff.Generation(**{**vars(request), "tap": ignore, "did": ignore})))


class Raising(Minimal):
    def eval(self, seq, tokens, tap):
        print("chatter")
        if len(tokens) == 1:
            raise ZeroDivisionError("no room")
        super().eval(seq, tokens, tap)
