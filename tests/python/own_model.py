"""A model that no built-in family can express, as a reference and as an engine that share only the weights.

Layer 0 keeps a moving sum:   memory ← sigmoid(W_keep x) ⊙ memory + tanh(W_drive x + b)
Layer 1 attends over a window of rotated keys that are also its values. Its keys add the previous token's
input, and its result is gated by layer 0's drive.
"""

import copy

import numpy as np

import firstdiff
from firstdiff._reference import Reference

VOCAB, WIDTH, HEADS, SHARED, SIZE, EPS, THETA = 50, 32, 4, 2, 8, 1e-6, 100.0
REACH = 6  # a token attends to this many positions
FREQUENCIES = THETA ** (-np.arange(0, SIZE, 2) / SIZE)


def random_weights():
    random = np.random.default_rng(0)
    shapes = dict.fromkeys(["keep", "drive", "recall", "query", "blend"], (WIDTH, WIDTH))
    shapes |= {"key": (SHARED * SIZE, WIDTH), "head": (VOCAB, WIDTH)}
    weights = {name: random.normal(0, WIDTH**-0.5, shape) for name, shape in shapes.items()}
    weights |= {name: random.uniform(0.5, 1.5, WIDTH) for name in ("norm0", "norm1", "norm2", "lag")}
    weights |= {"table": random.normal(0, 1, (VOCAB, WIDTH)), "bias": random.normal(0, 0.5, WIDTH)}
    return {name: value.astype(np.float32) for name, value in weights.items()}


W = random_weights()


def tensor(name, *inputs, heads=None, width=WIDTH, **more):
    """An entry of the schema. An input without a dot is in the same layer."""
    layer = name.rpartition(".")[0]
    return {
        "name": name,
        "row": [heads, SIZE] if heads else [width],
        "axes": ["token", "head", "channel"] if heads else ["token", "channel"],
        "inputs": [f"{layer}.{x}" if layer and "." not in x and x != "embed" else x for x in inputs],
        **more,
    }


SCHEMA = {
    "layers": ["moving sum", "glance"],
    "tensors": [
        tensor("embed", role="residual"),
        tensor("layers.0.normed", "embed", role="norm"),
        tensor("layers.0.keep", "normed"),
        tensor("layers.0.drive", "normed"),
        tensor("layers.0.trail", "keep", "drive", "memory", role="scan"),
        tensor("layers.0.memory", "keep", "drive", kind="accumulated", rows=1),
        tensor("layers.0.recall", "trail", role="term", label="recalled sum"),
        tensor("layers.0.output", "embed", "recall", role="residual"),
        tensor("layers.1.normed", "layers.0.output", role="norm"),
        tensor("layers.1.previous", "normed", kind="window", rows=1, source="layers.1.normed"),
        tensor("layers.1.query", "normed", heads=HEADS, role="rotation"),
        tensor("layers.1.key", "normed", "previous", heads=SHARED, role="rotation"),
        tensor("layers.1.keys", "key", heads=SHARED, kind="cache", source="layers.1.key", reach=REACH),
        tensor("layers.1.glance", "query", "keys", heads=HEADS, role="attention"),
        tensor("layers.1.blend", "glance", "layers.0.drive", role="term", label="blended glance"),
        tensor("layers.1.output", "layers.0.output", "blend", role="residual"),
        tensor("final_norm", "layers.1.output"),
        tensor("logits", "final_norm", width=VOCAB),
    ],
}

UNGATED = "the glance is not gated"


class OwnReference(Reference):
    path = "own-model"
    family = "own"
    schema = SCHEMA
    conventions = {"ungated": UNGATED}  # noqa: RUF012

    def embed(self, p, tokens):
        return p.value("embed", W["table"][tokens])

    def layer(self, p, index, h):
        x = p.norm("normed", h, W[f"norm{index}"], eps=EPS)
        return p.add("output", h, self.glance(p, x) if index else self.moving_sum(p, x))

    def moving_sum(self, p, x):
        keep = p.activate("keep", "sigmoid", p.linear(("keep", "its logits"), x, W["keep"]))
        drive = p.activate("drive", "tanh", p.linear(("drive", "its product"), x, W["drive"], W["bias"]))
        trail = np.empty_like(x)
        for s in p.segments:
            memory = p.load("memory", s)
            for t in range(s.first, s.first + s.rows):
                kept = p.inner(("trail", "what is kept"), keep[t] * memory)
                trail[t] = memory = p.carry("memory", kept + drive[t])
            p.store("memory", s, memory)
        return p.linear("recall", p.value("trail", trail), W["recall"])

    def glance(self, p, x):
        def rotated(stage, x):
            product = p.linear((stage, "its product"), x, W[stage])
            return p.rotate(stage, product, FREQUENCIES, head_size=SIZE, theta=THETA)

        previous = np.concatenate([p.extend("previous", s, x)[:-1] for s in p.segments])
        lag = np.broadcast_to(p.parameters(("key", "the lag's weight"), W["lag"]), x.shape)
        query = rotated("query", x)
        key = rotated("key", p.add(("key", "its input"), x, p.multiply(("key", "the lag"), lag, previous)))
        glance = np.empty_like(query)
        sources = p.heads("glance", HEADS, SHARED)
        for s in p.segments:
            keys, rows = p.extend("keys", s, key), slice(s.first, s.first + s.rows)
            for head, source in enumerate(sources if s.rows else []):
                own, shared = slice(head * SIZE, (head + 1) * SIZE), keys[:, source * SIZE :][:, :SIZE]
                site = ("glance", "the scores")
                scores = p.value(site, p.dot(site, query[rows, own], shared, transposed=True) * SIZE**-0.5)
                weights = p.value(("glance", "the weights"), p.causal_softmax(site, s, scores, reach=REACH))
                glance[rows, own] = p.dot("glance", weights, shared)
        glance = p.value("glance", glance)
        gate = p.earlier(("blend", "the gate"), "layers.0.drive")
        if p.departs("blend", UNGATED, "term"):
            gate = np.ones_like(gate)
        return p.linear("blend", p.multiply(("blend", "its input"), glance, gate), W["blend"])

    def final_norm(self, p, h):
        return p.norm("final_norm", h, W["norm2"], eps=EPS)

    def head(self, p, x):
        return p.linear("logits", x, W["head"])


class OwnEngine:
    """In float32. The option `bug` plants one."""

    info = firstdiff.EngineInfo(precision={"activations": "f32"})

    def __init__(self, config):
        self.bug = config.options.get("bug")
        self.sequences = {}

    def reset(self, seq):
        row = np.zeros((1, WIDTH), np.float32)
        self.sequences[seq] = {
            "memory": row,
            "previous": row,
            "keys": np.zeros((0, SHARED, SIZE), np.float32),
        }

    def fork(self, seq, source):
        self.sequences[seq] = copy.deepcopy(self.sequences[source])

    def states(self, seq, tap):
        for name, value in self.sequences[seq].items():
            tap(f"layers.{int(name != 'memory')}.{name}", value)

    def eval(self, seq, tokens, tap):
        def norm(x, weight):
            return W[weight] * x / np.sqrt((x * x).mean(-1, keepdims=True) + np.float32(EPS))

        def rotate(x, positions):
            a, b = np.split(x.reshape(len(x), -1, SIZE), 2, -1)
            angles = (positions[:, None, None] * FREQUENCIES).astype(np.float32)
            cos, sin = np.cos(angles), np.sin(angles)
            return np.concatenate([a * cos - b * sin, a * sin + b * cos], -1)

        def show(name, value):
            tap(name, value)
            return value

        if seq not in self.sequences:
            self.reset(seq)
        state, bug = self.sequences[seq], self.bug if len(tokens) == 1 else None
        h = show("embed", W["table"][tokens])

        x = show("layers.0.normed", norm(h, "norm0"))
        keep = show("layers.0.keep", 1 / (1 + np.exp(-x @ W["keep"].T)))
        drive = x @ W["drive"].T + (0 if bug == "no bias" else W["bias"])
        drive = show("layers.0.drive", np.maximum(drive, 0) if bug == "relu" else np.tanh(drive))
        trail, memory = np.empty_like(x), state["memory"]
        for t in range(len(x)):
            trail[t] = memory = keep[t] * memory + drive[t]
        if bug != "memory not written":
            state["memory"] = memory
        h = h + show("layers.0.recall", show("layers.0.trail", trail) @ W["recall"].T)

        x = show("layers.1.normed", norm(show("layers.0.output", h), "norm1"))
        previous, state["previous"] = np.concatenate([state["previous"], x[:-1]]), x[-1:]
        positions = len(state["keys"]) + np.arange(len(x))
        query = show("layers.1.query", rotate(x @ W["query"].T, positions + (bug == "late query")))
        key = show("layers.1.key", rotate((x + W["lag"] * previous) @ W["key"].T, positions))
        state["keys"] = np.concatenate([state["keys"], key])
        keys = state["keys"][:, [0, 1, 0, 1] if bug == "tiled heads" else [0, 0, 1, 1]]
        scores = np.einsum("thd,shd->hts", query, keys) / np.float32(SIZE**0.5)
        distances = positions[:, None] - np.arange(len(keys))
        scores[:, (distances < 0) | (distances >= REACH)] = -np.inf
        p = np.exp(scores - scores.max(-1, keepdims=True))
        glance = show("layers.1.glance", np.einsum("hts,shd->thd", p / p.sum(-1, keepdims=True), keys))
        gated = glance.reshape(len(x), -1) * (1 if self.bug == "ungated" else drive)
        blend = show("layers.1.blend", gated @ W["blend"].T)
        h = show("layers.1.output", blend if bug == "no residual" else h + blend)

        tap("logits", show("final_norm", norm(h, "norm2")) @ W["head"].T)
