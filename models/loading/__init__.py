"""The files that people have: single files, original folders, quantized weights and LoRAs.

files       safetensors, GGUF and torch files as tensors that are mapped, not read
names       the original and ComfyUI key names, against diffusers'
configs     a model's config, from its tensors' shapes
quantized   the marks by which a file says how its weights are quantized
models      checking a file from its header, and building its model
lora        a LoRA in any spelling, as changes to a model's parameters
adapters    applying those, behind diffusers' methods
"""
