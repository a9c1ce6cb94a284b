"""Train a byte-level language model with a cell of its own on the lines of a text file.

python examples/train_language_model.py FILE [--steps 300] [--device cpu]
torchrun --nproc-per-node 2 examples/train_language_model.py FILE
"""

import argparse
import os
from pathlib import Path

import numpy as np
import torch
from rich.progress import Progress

import fractalnb as ft

NEWLINE = 10


def layer(xs, weights):
    """A cell that no library has: one gate decides both what is forgotten and what is let in."""
    w, u, b = weights

    def cell(state, x):
        h, c = state
        keep, new, show = ft.split(x @ w + h @ u + b, 3)
        c = ft.tanh(new) + ft.sigmoid(keep) * (c - ft.tanh(new))
        return ft.sigmoid(show) * c, c  # a gate with no bound would let `h` grow at every byte

    zero = ft.zeros(u.shape[0])
    return ft.scan(cell, xs, init=(zero, zero))[0]


@ft.program
def encode(lines, ws, us, bs):
    return ft.map(lambda xs: ft.fold(layer, ft.zip(ws, us, bs), init=xs), lines)


class LanguageModel(torch.nn.Module):
    def __init__(self, depth, hidden, backend):
        super().__init__()
        self.encode = encode.on(backend)
        self.embed, self.predict = torch.nn.Embedding(256, hidden), torch.nn.Linear(hidden, 256)
        self.w, self.u = (torch.nn.Parameter(torch.randn(depth, hidden, 3 * hidden) * hidden**-0.5) for _ in range(2))
        self.b = torch.nn.Parameter(torch.zeros(depth, 3 * hidden))

    def forward(self, tokens, lengths):
        """The logits of the byte after each of `tokens`, which are lines of these lengths laid end to end."""
        layers = [ft.from_dense(each, depth=1) for each in (self.w, self.u, self.b)]
        return self.predict(self.encode(ft.from_lengths(self.embed(tokens), lengths), *layers).values)


def read_lines(file):
    lines = [line[:256] for line in Path(file).read_bytes().splitlines() if line.strip()]
    if not lines:
        raise SystemExit(f"{file} has no text")
    return lines


def train(model, lines, steps, batch, rank=0, ranks=1, mixed=True):
    """Gives the loss of each step, in nats for each byte, on this process's share of the batch."""
    device, rng = next(model.parameters()).device, np.random.default_rng(0)
    optimizer = torch.optim.Adam(model.parameters(), 3e-3)
    for _ in range(steps):
        drawn = [lines[number] for number in rng.integers(len(lines), size=batch)]
        own = [drawn[row] for row in ft.deal_rows([len(line) + 1 for line in drawn], ranks)[rank]]
        tokens = torch.tensor([byte for line in own for byte in (NEWLINE, *line)], device=device)
        with torch.autocast(device.type, torch.bfloat16, enabled=mixed and device.type == "cuda"):
            logits = model(tokens, [len(line) + 1 for line in own])
        loss = torch.nn.functional.cross_entropy(logits.float(), tokens.roll(-1))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        yield loss.item()


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("file")
    for name, default in ("steps", 300), ("batch", 64), ("depth", 2), ("hidden", 256):
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cuda" if torch.cuda.is_available() else "cpu")
    options = parser.parse_args(arguments)
    try:
        lines = read_lines(options.file)
    except OSError as error:
        parser.error(str(error))
    rank, ranks = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
    if options.device == "cuda":
        torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", 0)))
    torch.manual_seed(0)
    model = LanguageModel(options.depth, options.hidden, options.device).to(options.device)
    if ranks > 1:
        torch.distributed.init_process_group("nccl" if options.device == "cuda" else "gloo")
        model = torch.nn.parallel.DistributedDataParallel(model)
    with Progress(disable=rank > 0) as progress:
        task = progress.add_task("compiling", total=options.steps)
        for loss in train(model, lines, options.steps, options.batch, rank, ranks):
            progress.update(task, advance=1, description=f"{loss / np.log(2):.2f} bits for each byte")
    if ranks > 1:
        torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main()
