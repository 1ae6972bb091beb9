"""The weights of ComfyUI's own model: mapped from their file, merged with patches, and placed on the ranks.

comfy_weights  what this package uses of ComfyUI's internals
attributes     what loading and placing set on a layer
loading        load a model with its weights in the file's mapping, again in each worker
state_dicts    read any Wan file as the state dict that ComfyUI expects
lazy_weight    a weight that is cast or dequantized only when it is read
parts          the plain tensors inside a weight of any format
patches        what a patcher changes in the weights, and merging it
merged_weight  a parameter that is merged only when it is read
merge_on_read  give the model in ComfyUI's process such parameters
streaming      bind each block's weights for the length of its forward
landing        merge and bind replicated blocks as they arrive, in the first forward
fp8_matmul     which layers multiply in fp8
placement      replicate, shard or offload the weights
"""
