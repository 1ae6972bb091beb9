"""Warn of prompts that are longer than the text length, which diffusers cuts without a word."""

import warnings
from collections.abc import Iterable
from typing import Any

from diffusers.pipelines.wan.pipeline_wan import prompt_clean

_SHOWN_CHARACTERS = 40


def token_count(tokenizer: Any, text: str) -> int:
    """Return how many tokens a text has before the pipelines cut it."""
    return len(tokenizer(prompt_clean(text), verbose=False).input_ids)


def warn_if_cut(tokenizer: Any, prompts: str | Iterable[str], max_tokens: int) -> None:
    """Give one warning for all the prompts that have more than `max_tokens` tokens."""
    texts = [prompts] if isinstance(prompts, str) else prompts
    lengths = {text: token_count(tokenizer, text) for text in dict.fromkeys(texts)}
    cut = [text for text, length in lengths.items() if length > max_tokens]
    if not cut:
        return
    start = cut[0][:_SHOWN_CHARACTERS] + "..." * (len(cut[0]) > _SHOWN_CHARACTERS)
    others = f" ({len(cut)} prompts are too long in all)" if len(cut) > 1 else ""
    warnings.warn(
        f"The prompt {start!r} has {lengths[cut[0]]} tokens and is cut to the text length, {max_tokens}, "
        f"so its end is ignored{others}; shorten it, or put what matters first.",
        stacklevel=2,
    )
