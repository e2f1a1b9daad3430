"""Two tiny models, each with a generated task. A model takes a batch and returns its mean loss."""

import functools

import torch
from torch import Tensor, nn
from torch.nn import functional

_WIDTH = 32


@functools.cache
def _grammar(symbols: int) -> Tensor:
    """How likely each symbol is after each pair. It is the same for every seed."""
    generator = torch.Generator().manual_seed(symbols)
    after_last, after_one_before = 2 * torch.randn(2, symbols, symbols, generator=generator)
    return torch.softmax(after_one_before[:, None] + after_last, -1)


def _sentences(count: int, length: int, symbols: int, generator: torch.Generator) -> Tensor:
    drawn = list(torch.randint(symbols, (2, count), generator=generator))
    while len(drawn) < length:
        drawn.append(torch.multinomial(_grammar(symbols)[drawn[-2], drawn[-1]], 1, generator=generator)[:, 0])
    return torch.stack(drawn, 1)


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.norm, self.qkv, self.out = nn.LayerNorm(_WIDTH), nn.Linear(_WIDTH, 3 * _WIDTH), nn.Linear(_WIDTH, _WIDTH)
        self.mlp = nn.Sequential(
            nn.LayerNorm(_WIDTH), nn.Linear(_WIDTH, 2 * _WIDTH), nn.GELU(), nn.Linear(2 * _WIDTH, _WIDTH)
        )

    def forward(self, x: Tensor) -> Tensor:
        query, key, value = self.qkv(self.norm(x)).unflatten(-1, (3, 2, -1)).permute(2, 0, 3, 1, 4)
        attended = functional.scaled_dot_product_attention(query, key, value, is_causal=True)
        x = x + self.out(attended.transpose(1, 2).flatten(2))
        return torch.add(x, self.mlp(x))


class Gpt(nn.Module):
    """Predicts the next symbol of a second-order Markov chain."""

    symbols, length = 32, 16

    def __init__(self) -> None:
        super().__init__()
        self.embedding, self.positions = nn.Embedding(self.symbols, _WIDTH), nn.Embedding(self.length, _WIDTH)
        self.body = nn.Sequential(Block(), Block(), nn.LayerNorm(_WIDTH), nn.Linear(_WIDTH, self.symbols))

    @classmethod
    def batch(cls, count: int, generator: torch.Generator) -> list[Tensor]:
        return [_sentences(count, cls.length + 1, cls.symbols, generator)]

    def forward(self, text: Tensor) -> Tensor:
        logits = self.body(self.embedding(text[:, :-1]) + self.positions.weight)
        return functional.cross_entropy(logits.float().flatten(0, 1), text[:, 1:].flatten())


class Transducer(nn.Module):
    """Transcribes such a chain from two noisy frames for each symbol. The last class is the blank."""

    symbols, length, features = 12, 6, 16

    def __init__(self) -> None:
        super().__init__()
        self.encoder = nn.Sequential(
            nn.Linear(3 * self.features, _WIDTH), nn.GELU(), nn.LayerNorm(_WIDTH), nn.Linear(_WIDTH, _WIDTH)
        )
        self.embedding, self.norm = nn.Embedding(self.symbols + 1, _WIDTH), nn.LayerNorm(_WIDTH)
        self.lstm, self.joiner = nn.LSTM(_WIDTH, _WIDTH, batch_first=True), nn.Linear(_WIDTH, self.symbols + 1)
        self.with_onednn = True

    @classmethod
    def batch(cls, count: int, generator: torch.Generator) -> list[Tensor]:
        labels = _sentences(count, cls.length, cls.symbols, generator)
        sounds = torch.randn(cls.symbols, 2, cls.features, generator=torch.Generator().manual_seed(0))
        frames = sounds[labels].flatten(1, 2)
        return [frames + 1.5 * torch.randn(frames.shape, generator=generator), labels]

    def forward(self, frames: Tensor, labels: Tensor) -> Tensor:
        from torchaudio.functional import rnnt_loss  # type: ignore[import-untyped]

        encoded = self.encoder(functional.pad(frames, (0, 0, 1, 1)).unfold(1, 3, 1).flatten(2))
        history = self.norm(self.embedding(functional.pad(labels, (1, 0), value=self.symbols)))
        with torch.backends.mkldnn.flags(enabled=self.with_onednn, allow_tf32=None):
            predicted, _ = self.lstm(history)
        logits = self.joiner((encoded[:, :, None] + predicted[:, None]).tanh())
        lengths = [torch.full((len(labels),), each.shape[1], dtype=torch.int32) for each in (frames, labels)]
        loss: Tensor = rnnt_loss(logits.float(), labels.int(), *lengths)  # it has no bf16 kernel
        return loss / self.length


CLASSES: dict[str, type[Gpt] | type[Transducer]] = {"gpt": Gpt, "transducer": Transducer}
