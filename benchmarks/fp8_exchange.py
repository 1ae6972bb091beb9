"""How far fp8 on the wire moves a forward, beside what bf16 does already.

The model is as deep as the 1.3B, with heads of its size and random weights. Those attend almost evenly,
where trained ones do not, so the queries are also scaled up to sharpen attention.
"""

import torch
from diffusers import WanTransformer3DModel
from side_by_side import is_rank, launch
from transformer import forward, parallelized

import wan_sp

CONFIG = {"num_attention_heads": 2, "ffn_dim": 1024, "num_layers": 30, "text_dim": 64}


@torch.no_grad()
def on_ranks() -> None:
    mesh, rows = wan_sp.init_mesh(), []
    for sharpness in (1, 4, 8):
        torch.manual_seed(0)
        model = WanTransformer3DModel(**CONFIG).eval()
        for block in model.blocks:
            block.attn1.norm_q.weight.mul_(sharpness)
        video, timestep, text = torch.randn(1, 16, 4, 24, 32), torch.tensor([500]), torch.randn(1, 64, 64)
        exact = forward(model, (video, timestep, text))
        for name, x in model.named_parameters():
            if not {*name.split(".")} & {*model._keep_in_fp32_modules}:
                x.data = x.data.bfloat16()
        variants = model, parallelized(model, mesh), parallelized(model, mesh, fp8_exchange=True)
        outputs = (forward(each, (video.bfloat16(), timestep, text.bfloat16())) for each in variants)
        errors = (f"{(x - exact).norm() / exact.norm():.1%}" for x in outputs)
        rows.append(f"| {sharpness} | {' | '.join(errors)} |")
    if mesh.sp.is_leader:
        print("Relative RMS error of the output, against stock in fp32\n")
        print(
            "| Spread of the logits | Stock in bf16 | wan-sp in bf16 | With fp8_exchange |\n|---|---|---|---|"
        )
        print("\n".join(rows))


if __name__ == "__main__":
    if is_rank():
        on_ranks()
    else:
        launch()
