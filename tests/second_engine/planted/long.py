"""Bugs that begin only after hundreds or thousands of tokens."""

from dataclasses import replace

import numpy as np
from arithmetic import round_to
from long_runs import DELTA, DENSE, MAMBA, ONE_LAYER, RING, SLIDING, scaled
from routines import swap
from serving import Serving, Tiled

from planted.bug import CHUNKED, PAGE, group

BUGS = []


def long_group(title):
    def label(*place, pieces=(700, 5, 1, 1), layers=Serving, **settings):
        return group(title, BUGS)(*place, pieces=pieces, kernels=Tiled, layers=layers, **settings)

    return label


position, context, window, page, micro_batch, tile, number_range = map(
    long_group, ("position", "context", "window", "page", "micro-batch", "tile", "range")
)

PAST_1024 = {"pieces": (1100, 5, 1, 1)}
TWO_SCANS = replace(DELTA, layers="ss")


@position(DENSE, 0, "q_rope", "precision", "rope_position", everywhere=True)
class PositionsInBf16(Serving):
    """Positions are cast to bf16, which past 256 holds only some of them."""

    def positions(self):
        return round_to("bf16", super().positions())


@position(ONE_LAYER, 0, "q_rope", "precision", "rope_position", pieces=(2100, 1, 1))
class PositionsInF16(Serving):
    """Positions are cast to f16, which past 2,048 holds only the even ones."""

    def positions(self):
        return round_to("f16", super().positions())


@position(DENSE, 1, "q_rope", "rope_position", pieces=(1022, 1, 1, 1, 1))
class RopeTableEnds(Serving):
    """The table of cosines has 1,024 rows, and a later position takes the last of them."""

    def positions(self):
        return np.minimum(super().positions(), 1023)


@position(DENSE, 1, "q_rope", "rope_position")
class PositionsRestartInMicroBatch(Serving):
    """Each micro-batch counts its positions from the start of the step."""

    def positions(self):
        return super().positions() - (self.piece.start - self.step.start)


@context(scaled("longrope"), 0, "q_rope", "rope_layout", everywhere=True)
class LongFactorsNeverUsed(Serving):
    """LongRoPE keeps its short factors past the original context."""

    def length_for_rope(self):
        return 1


@context(scaled("longrope"), 0, "q_rope", "rope_layout", everywhere=True, pieces=(598, 1, 1, 1, 1))
class LongFactorsOneTokenEarly(Serving):
    """The switch tests for at least the original context, where it should test for more."""

    def length_for_rope(self):
        return super().length_for_rope() + 1


@context(scaled("dynamic"), 0, "q_rope", "rope_layout", everywhere=True, pieces=(800, 1, 0, 30, 1))
class DynamicBaseStaysGrown(Serving):
    """The base that a long sequence made is kept for the short one after it."""

    longest = 0

    def length_for_rope(self):
        self.longest = max(self.longest, super().length_for_rope())
        return self.longest


@window(SLIDING, 1, "attn", "mask")
class WindowOneTooWide(Tiled):
    """A token sees the window's number of earlier positions, and its own as well."""

    def tiled_attention(self, q, k, v, scale, end, window):
        return super().tiled_attention(q, k, v, scale, end, window + 1)


@window(SLIDING, 1, "attn", "mask")
class WindowIgnoredInPrefill(Tiled):
    """Only the decode kernel is told of the window."""

    def tiled_attention(self, q, k, v, scale, end, window):
        return super().tiled_attention(q, k, v, scale, end, window * (len(q) == 1))


@window(SLIDING, 1, "attn", "mask", pieces=(1000, 5, 1, 1))
class WindowOnlySkipsTiles(Tiled):
    """Keys before the window of a tile's first query are skipped, but the mask itself is only causal."""

    def hides(self, query, key, window):
        return key > query


@window(SLIDING, 1, "k_cache", "cache_offset", layers=RING, pieces=(700, 1, 1, 1))
class RingLeftInOrderByPrefill(RING):
    """Prefill leaves its last rows in order, and decode then writes at the position modulo the window."""

    def roll(self, rows):
        return rows if self.step.count > 1 else super().roll(rows)


@window(SLIDING, 1, "attn", "mask", "update_order", "cache_offset", layers=RING, pieces=(590, 100, 1, 1))
class RingWrittenBeforeRead(RING):
    """A piece overwrites the ring's oldest rows before it attends, so its first tokens do not see them."""

    def read_cache(self, stage, new_rows):
        return super().read_cache(stage, new_rows)[-self.window :]


@page(DENSE, 1, "attn", "cache_offset", "wrong_row", **PAST_1024)
class PageNumberWraps(Serving):
    """Attention holds a page's number in 6 bits, so past 1,024 positions it reads the first pages again."""

    def read_cache(self, stage, new_rows):
        cache = super().read_cache(stage, new_rows)
        return cache[np.arange(len(cache)) % (64 * PAGE)]


@page(DENSE, 1, "k_cache", "cache_offset", pieces=(1022, 1, 1, 1, 1))
class CacheWriteWraps(Serving):
    """The write index has 10 bits, so position 1,024 overwrites position 0, and its own row stays zero."""

    def write_cache(self, stage, earlier, rows):
        cache = np.concatenate([earlier, 0 * rows])
        cache[np.arange(self.piece.start, self.end) % 1024] = rows
        self.in_reach[stage] = cache
        return cache


@micro_batch(TWO_SCANS, 1, "scan", "state_not_read", "term_dropped", **CHUNKED)
class StateLostBetweenMicroBatches(Serving):
    """Each micro-batch after a step's first starts its scan from zero."""

    def scan(self, q, k, v, beta, g, state):
        return super().scan(q, k, v, beta, g, state * (self.piece.start == self.step.start))


@micro_batch(TWO_SCANS, 1, "conv", "state_not_read", "term_dropped", **CHUNKED)
class ConvWindowLostBetweenMicroBatches(Serving):
    """Each micro-batch after a step's first convolves its first tokens with zeros."""

    def state(self, stage, *shape):
        return super().state(stage, *shape) * (stage != "conv_state" or self.piece.start == self.step.start)


@micro_batch(MAMBA, 0, "scan", "state_stale", "term_dropped", pieces=(40, 700, 1), declared={"chunk": 256})
class MicroBatchesStartFromStepsState(Serving):
    """Every micro-batch of a step is given the state from before that step."""

    def state(self, stage, *shape):
        if stage != "recurrent_state":
            return super().state(stage, *shape)
        if self.piece.start == self.step.start:
            self.initial = super().state(stage, *shape)
        return self.initial


@micro_batch(DENSE, 1, "attn", "mask", "state_not_read")
class MicroBatchSeesOnlyItself(Serving):
    """A micro-batch after a step's first is not given the keys of those before it."""

    def read_cache(self, stage, new_rows):
        cache = super().read_cache(stage, new_rows)
        return cache if self.piece.start == self.step.start else cache[-len(new_rows) :]


@tile(DENSE, 1, "attn", "mask", "term_dropped", pieces=(1100, 1, 1))
class LastShareDropped(Tiled):
    """In decode the number of shares is rounded down, so the keys after the last whole one are left out."""

    def shares(self, keys):
        return super().shares(keys)[: max(1, len(keys) // self.share)]


@tile(DENSE, 1, "attn", "update_order", "activation", pieces=(1100, 1, 1))
class SharesMergedWithoutRescale(Tiled):
    """The shares' sums are added as they are, though each has its own top score."""

    def merge(self, parts):
        return sum(part.weighted for part in parts) / sum(part.total for part in parts)


@tile(DENSE, 1, "attn", "mask", **PAST_1024)
class MaskTableEnds(Tiled):
    """The mask is a table of 1,024 columns, and no later key is hidden within its tile."""

    def hides(self, query, key, window):
        return (key > query) & (key < 1024)


@tile(DENSE, 1, "mlp_up", "wrong_row")
class RowIndexWraps(Serving):
    """One product holds a row's index in 8 bits, so rows 256 to 511 of a micro-batch read the first 256."""

    def linear(self, name, x):
        return super().linear(name, x[np.arange(len(x)) % 256] if name.endswith("up_proj") else x)


FLAT = replace(ONE_LAYER, theta=1e12)  # Most pairs hardly turn, so equal tokens have nearly equal scores.


@number_range(FLAT, 0, "attn", "precision", prompt="repeated", pieces=(2600, 1))
class SoftmaxSumInF16(Tiled):
    """The weights are added one by one to a sum in f16, which loses more of each as it grows."""

    def add_weights(self, total, weights):
        terms = np.concatenate([total, weights], -1).astype(np.float16)
        return np.cumsum(terms, -1, np.float16)[..., -1:].astype(np.float32)


@number_range(
    replace(FLAT, value_gain=100), 0, "attn", "non_finite", "precision", prompt="repeated", pieces=(1500, 1)
)
class WeightedValuesOverflowF16(Tiled):
    """The weighted values are stored in f16 before they are divided by the weights' sum."""

    def merge(self, parts):
        return super().merge([part._replace(weighted=round_to("f16", part.weighted)) for part in parts])


@number_range(replace(MAMBA, memory=(1, 4)), 0, "scan", "non_finite", declared={"chunk": 256})
class DecayAsRatioOverflows(Tiled):
    """The decay between two tokens is exp(a) · exp(-b), which a chunk of 256 takes out of f32's range."""

    def decays(self, log_decay):
        return np.tril(np.exp(log_decay) * swap(np.exp(-log_decay)))
