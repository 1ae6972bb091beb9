"""The operations of a Wan block, each in as few passes over memory as a GPU allows.

kitchen   comfy-kitchen's kernels, and whether each works on this GPU
fused     norms, gates, RoPE and fp8 casts: one kernel each, or plain torch
formats   the quantized formats: how each is dequantized, and multiplied in low precision
deltas    all the LoRAs on one layer, combined into one
linear    the quantized linear layer, and any linear layer prepared once for several calls
"""
