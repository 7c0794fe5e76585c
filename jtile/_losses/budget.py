"""How the loss is cut into chunks, so that its temporaries stay within a number of bytes."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable

from pallas_kernels.space.indices import cdiv, round_up

_TOKENS = 4096  # In a chunk, by default. With fewer, adding to the weights' gradient shows.
_TOKENS_FORWARD = 16384  # The same without gradients, when no logits are held.
_FOR_ONE_CHUNK = 1.125  # One chunk may take this much of that memory: it needs no float32 dW.
_STEP = 128  # Chunks are multiples of this, for whole tiles,
_LONG = 2048  # and longer ones than this of twice as much, for the widest tiles.
_WAVE = 33 * _STEP  # An H100 has 4 x 33 SMs, so chunks of columns in these fill whole waves.
_VECTORS = 96  # Bytes for each token, of sums and factors.


@dataclasses.dataclass(frozen=True)
class Chunks:
    """So many `tokens` at a time. With `columns`, gradients take so many of those instead."""

    tokens: int
    columns: int | None = None


@dataclasses.dataclass(frozen=True)
class Budget:
    """One device's sizes, and which gradients are wanted."""

    tokens: int
    width: int
    vocabulary: int
    itemsize: int
    has_dx: bool
    has_dw: bool
    has_gradients: bool = True

    @property
    def _copies(self) -> bool:
        """Whether products copy their operands: to transpose 32 bits, or to pad rows for TMA."""
        return self.itemsize > 2 or self.vocabulary % 8 != 0 or self.width % 8 != 0

    def _logits(self, tokens: int, columns: int, stores: bool) -> int:
        """A chunk's, if it `stores` them; its rows' partial sums; its inputs, masked and scaled."""
        cells = tokens * round_up(columns, _STEP)
        inputs = 2 + (tokens < self.tokens)  # A slice of them may be a copy too.
        own = (cells * stores + inputs * tokens * self.width) * self.itemsize * (1 + self._copies)
        return own + cells // 8 + 2 * self._copies * self.width * columns * self.itemsize

    def bytes(self, chunks: Chunks) -> int:
        """At most."""
        weights, fixed = self.width * self.vocabulary, _VECTORS * self.tokens + 16 * self.vocabulary
        stores = self.has_gradients and chunks.columns is None
        by_tokens = self._logits(min(chunks.tokens, self.tokens), self.vocabulary, stores)
        if chunks.columns is None:
            return fixed + by_tokens + 4 * weights * (self.has_dw and chunks.tokens < self.tokens)
        part = self.width * chunks.columns * self.itemsize  # Of the weights, then their gradient.
        dx = 4 * self.tokens * self.width * self.has_dx
        return fixed + max(by_tokens, self._logits(self.tokens, chunks.columns, True) + part + dx)

    def _most(self, size: int, cap: int, make: Callable[[int], Chunks]) -> int | None:
        """The largest even chunks of `size` whose bytes are within the cap."""
        shares = (cdiv(size, n) for n in range(1, cdiv(size, _STEP) + 1))
        sizes = {round_up(n, _STEP * (1 + (_LONG < n < size))) for n in shares}
        return max((n for n in sizes if self.bytes(make(n)) <= cap), default=None)

    def chunks(self, cap: int | None) -> Chunks:
        """Cutting the vocabulary needs no float32 copy of the weights, but one more product."""
        usual = _TOKENS if self.has_gradients else _TOKENS_FORWARD
        limit = self.bytes(Chunks(usual)) if cap is None else cap
        if cap is None and self.bytes(Chunks(self.tokens)) <= limit * _FOR_ONE_CHUNK:
            return Chunks(self.tokens)
        if tokens := self._most(self.tokens, limit, Chunks):
            return Chunks(tokens)
        least = self.bytes(Chunks(_STEP))
        if self.has_dw:
            columns = self._most(self.vocabulary, limit, lambda n: Chunks(_STEP, n))
            if columns and columns % _WAVE < columns // 8:
                columns -= columns % _WAVE
            if columns and (tokens := self._most(self.tokens, limit, lambda n: Chunks(n, columns))):
                return Chunks(tokens, columns)
            least = min(least, self.bytes(Chunks(_STEP, _STEP)), self.bytes(Chunks(self.tokens)))
        raise ValueError(
            f"linear_cross_entropy: max_bytes is {cap}, and {self.tokens} tokens of {self.width} "
            f"features over {self.vocabulary} columns need at least {least}; raise it."
        )
