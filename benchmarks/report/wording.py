"""How every page writes a figure, a peer and an outcome, so that one figure has one value."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Any

from .results import is_right

_TIE = 1.05  # a ratio closer to 1 than this is neither a win nor a loss
# A peer's library, by how the peer's name starts.
_LIBRARIES = {
    "cuDNN": "cuDNN",
    "cuBLAS": "cuBLAS",
    "JAX": "JAX",
    "FLA": "flash-linear-attention",
    "PyTorch|torch|FlexAttention|embedding_bag|varlen_attn": "PyTorch",
    "our ": "our own programs",
    ".*numba": "Numba",
}


def library(entry: dict[str, Any]) -> str:
    peer = entry.get("peer") or "another peer"
    return next((name for start, name in _LIBRARIES.items() if re.match(start, peer)), peer.partition(",")[0])


def peer_name(entry: dict[str, Any]) -> str:
    return re.sub(r"^FLA\b", _LIBRARIES["FLA"], entry.get("peer", ""))


def outcome(entry: dict[str, Any]) -> str:
    if not is_right(entry):
        return "failed"
    return "faster" if entry["ratio"] > _TIE else "slower" if entry["ratio"] < 1 / _TIE else "tied"


def number(value: float | None, unit: int = 1) -> str:
    """Three significant digits, or all that come before the point."""
    if value is None:
        return ""
    return f"{value / unit:.0f}" if abs(value / unit) >= 99.95 else f"{value / unit:#.3g}"


def table(lines: Sequence[dict[str, str]]) -> str:
    rows = [list(lines[0]), ["---"] * len(lines[0]), *(line.values() for line in lines)]
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)
