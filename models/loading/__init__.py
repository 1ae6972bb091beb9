"""Load the files that people have: single files, original folders, quantized weights and LoRAs.

folders       find and check a pipeline's folder
key_mapping   the original and ComfyUI key names, and diffusers'
configs       infer a model's config from its tensors' shapes
quantization  read how a file's weights are quantized
file_kinds    tell whether a file holds a Wan transformer or VAE
diagnosis     name what a file holds that we do not run
digests       hash files, and describe weights by their content
checkpoint    check a file from its header, and build its model
lora_sources  find a LoRA's file and its config
lora_files    read a LoRA in any naming scheme
"""
