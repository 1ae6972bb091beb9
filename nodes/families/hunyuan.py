"""HunyuanVideo 1.0 and 1.5."""

from wan_sp.nodes.families.family import AttentionNames, Family

HUNYUAN = Family(
    "HunyuanVideo",
    "comfy.ldm.hunyuan_video.model",
    mark="txt_in.individual_token_refiner.blocks.0.norm1.weight",
    after_exchange=["img_mlp", "linear2"],
    independent="videos",
    self_attention=AttentionNames("", "num_heads", ["img_attn.qkv"]),
    beside_the_video=("txt_", "img_mod"),
    text_input=("txt_in.input_embedder", "the text encoders of this version of HunyuanVideo"),
    joined_text="txt",
    whole_widths=1,
)
