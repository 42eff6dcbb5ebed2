"""The limits on what an engine may keep, which are checked before any work is done."""

from typing import Any

MOST_KEPT_LATENTS = 30_000_000
MOST_DRAWN_WEIGHTS = 250_000_000


def keeps_latents(levels: int, rows: int, draws: int) -> bool:
    """Say whether there is room to keep every draw of w."""
    return levels * draws * rows <= MOST_KEPT_LATENTS


def check_room(levels: int, rows: int, weights: int, options: dict[str, Any]) -> None:
    """Refuse a run whose draws would not fit in memory. `options` include the defaults."""
    draws = options.get("draws", 0) * options.get("chains", 1)
    if (size := levels * draws * weights) > MOST_DRAWN_WEIGHTS:
        raise ValueError(
            f"These draws would hold {size:,} weights, and the limit is {MOST_DRAWN_WEIGHTS:,}. "
            f"Ask for fewer draws, chains or quantiles."
        )
    if options.get("latent") and not keeps_latents(levels, rows, draws):
        raise ValueError(
            f"latent=True keeps w for every draw, quantile and row, and the limit is "
            f"{MOST_KEPT_LATENTS:,} values. Ask for fewer draws or quantiles, or leave out latent=."
        )
