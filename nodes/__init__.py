"""The ComfyUI nodes. They return ordinary MODEL and VAE values, whose work is done in worker processes.

host/      runs in ComfyUI's process: the nodes, their checks, and the sending of each forward
worker/    runs in the workers: ComfyUI's own model on a rank's tokens
protocol   all that crosses between the two, which never import each other
common/    runs in both: loading a model from its file, its weight patches, and what is watched for patches
comfy/     every private name of ComfyUI's
families/  what is particular to Wan, LTX, H3 and HunyuanVideo
mirror/    call by copy and restore

`host/extension.py` and what it imports load when ComfyUI starts, so they must not import diffusers.
"""
