"""A tiny language model with a layer of a new kind: a token shift, and a gated state that rotates.

python model.py                                    # writes its weights
cc -I../../core/abi port.c -o port -lm && ./port 2
firstdiff check --reference model:load dump
"""

import torch
import torch.nn.functional as F
from torch import nn

V, D, H, L = 50, 32, 48, 3


class Echo(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.mix = nn.Parameter(torch.rand(D))
        self.value = nn.Linear(D, D, bias=False)
        self.forget = nn.Linear(D, D)
        self.gate = nn.Linear(D, D, bias=False)
        self.out = nn.Linear(D, D, bias=False)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        before = F.pad(x, (0, 0, 1, -1))
        x = x + self.mix * (before - x)
        v, f = self.value(x), torch.sigmoid(self.forget(x))
        state, rows = torch.zeros_like(v[:, 0]), []
        for t in range(x.shape[1]):
            state = f[:, t] * state.roll(1, -1) + (1 - f[:, t]) * v[:, t]
            rows.append(state / (1 + state.abs()))
        return self.out(torch.stack(rows, 1) * F.silu(self.gate(x)))


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.norm1, self.echo = nn.RMSNorm(D, eps=1e-5), Echo()
        self.norm2, self.up, self.down = (
            nn.RMSNorm(D, eps=1e-5),
            nn.Linear(D, H, bias=False),
            nn.Linear(H, D, bias=False),
        )

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        x = x + self.echo(self.norm1(x))
        return x + self.down(F.gelu(self.up(self.norm2(x))))


class Net(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embed = nn.Embedding(V, D)
        self.blocks = nn.ModuleList(Block() for _ in range(L))
        self.norm, self.head = nn.RMSNorm(D, eps=1e-5), nn.Linear(D, V, bias=False)

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        x = self.embed(tokens)
        for block in self.blocks:
            x = block(x)
        return self.head(self.norm(x))


def load() -> Net:
    net = Net()
    net.load_state_dict(torch.load("weights.pt"))
    return net


if __name__ == "__main__":
    torch.manual_seed(0)
    net = Net()
    for name, p in net.named_parameters():
        if "norm" in name:
            nn.init.uniform_(p, 0.5, 1.5)
    torch.save(net.state_dict(), "weights.pt")
    torch.cat([p.detach().flatten() for p in net.parameters()]).numpy().tofile("weights.bin")
