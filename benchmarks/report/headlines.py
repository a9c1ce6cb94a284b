"""The few results that the README repeats."""

from __future__ import annotations

import textwrap
from collections.abc import Sequence
from typing import Any

from .results import is_right
from .wording import number, peer_name, table

_LEAD = "gated_delta"
TITLES = {
    _LEAD: "Gated DeltaNet",
    "delta_training": "Training DeltaNet",
    "mamba2": "Mamba-2",
    "gla_training": "Training gated linear attention",
    "attention": "Attention, from its definition",
    "attention_training": "Training that attention",
    "token_loss": "Output layer with its cross-entropy",
    "generation": "Generating with GPT-2",
    "lstm_256": "LSTM, 32 layers of width 256",
    "lstm_1024": "LSTM, 32 layers of width 1024",
    "ragged_lstm": "LSTM, with new lengths in each call",
    "lstm_gradient_512": "Training an LSTM, 8 layers of width 512",
    "peephole_lstm": "Peephole LSTM",
    "flash_attention_4096": "Attention, written in blocks, length 4096",
    "matmul": "Matrix product, size 4096",
}


def _recorded(entries: Sequence[dict[str, Any]]) -> dict[str, dict[str, Any]]:
    found = {entry["row"]: entry for entry in entries if "gpu" in entry.get("hardware", {})}
    return {row: found[row] for row in TITLES if row in found}


def headline(entries: Sequence[dict[str, Any]]) -> str:
    entry = _recorded(entries).get(_LEAD)
    if entry is None or not is_right(entry):
        return f"`fractalnb bench {_LEAD}` times it beside the hand-written kernels of flash-linear-attention."
    tokens, _, heads = entry["shape"].rpartition(" x ")
    return textwrap.fill(
        f"On one {entry['hardware']['gpu']} it runs {tokens}, with {heads.replace('x', ' heads of width ')} in "
        f"{entry['dtype']}, in **{number(entry['ours_ms'])} ms**. The hand-written kernels of flash-linear-attention "
        f"take **{number(entry['peer_ms'])} ms**.",
        120,
        break_on_hyphens=False,
    )


def highlights(entries: Sequence[dict[str, Any]]) -> str:
    if not (found := _recorded(entries)):
        return "No results have been recorded."
    lines = [
        {
            "Program": TITLES[row],
            "Type": entry["dtype"],
            "Peer": peer_name(entry),
            "Times as fast": number(entry["ratio"]) if is_right(entry) else "failed",
        }
        for row, entry in found.items()
    ]
    gpus = " and one ".join(dict.fromkeys(entry["hardware"]["gpu"] for entry in found.values()))
    return f"Measured on one {gpus}:\n\n{table(lines)}"
