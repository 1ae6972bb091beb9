"""Miniature Wans from the real classes, which need no download: with random weights, and one trained."""

import string
from pathlib import Path
from typing import Any

import torch
from diffusers import AutoencoderKLWan, UniPCMultistepScheduler, WanTransformer3DModel
from tokenizers import Tokenizer, models, pre_tokenizers, processors
from transformers import PreTrainedTokenizerFast, UMT5Config, UMT5EncoderModel

TEXT_WIDTH = 32
TOY = Path(__file__).parents[1] / "pipelines" / "toy"
"""A pipeline that moves coloured shapes. `scripts/toy/make.py` trained it."""


def randn(*shape: int, seed: int = 0) -> torch.Tensor:
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def transformer(model_cls: Any = WanTransformer3DModel, **config: Any) -> Any:
    small = {
        "num_attention_heads": 4,
        "attention_head_dim": 12,
        "ffn_dim": 32,
        "num_layers": 2,
        "freq_dim": 32,
    }
    return model_cls(**{**small, "text_dim": TEXT_WIDTH, **config}).eval()


def vae(**config: Any) -> AutoencoderKLWan:
    return AutoencoderKLWan(**{"base_dim": 4, "num_res_blocks": 1, **config}).eval()


def text_components() -> dict[str, Any]:
    """Return a character-level tokenizer, a text encoder to match, and Wan's scheduler."""
    pieces = ["<pad>", "</s>", "<unk>", "\N{LOWER ONE EIGHTH BLOCK}", *string.ascii_letters, *string.digits]
    spelling = Tokenizer(models.Unigram([(piece, -1.0) for piece in pieces], unk_id=2))
    spelling.pre_tokenizer = pre_tokenizers.Metaspace()
    spelling.post_processor = processors.TemplateProcessing(single="$A </s>", special_tokens=[("</s>", 1)])
    config = UMT5Config(
        vocab_size=len(pieces), d_model=TEXT_WIDTH, d_kv=8, d_ff=32, num_layers=1, num_heads=2
    )
    return {
        "tokenizer": PreTrainedTokenizerFast(
            tokenizer_object=spelling, pad_token="<pad>", eos_token="</s>", unk_token="<unk>"
        ),
        "text_encoder": UMT5EncoderModel(config).eval(),
        "scheduler": UniPCMultistepScheduler(
            prediction_type="flow_prediction", use_flow_sigmas=True, flow_shift=3.0
        ),
    }
