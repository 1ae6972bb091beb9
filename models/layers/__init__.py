"""The operations of a Wan block, each in as few passes over memory as a GPU allows.

formats   the quantized formats: how each is dequantized, and multiplied in low precision
deltas    all the LoRAs on one layer, combined into one
linear    the quantized linear layer, and any linear layer prepared once for several calls
"""
