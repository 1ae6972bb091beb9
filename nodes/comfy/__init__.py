"""Every private name of ComfyUI's that wan-sp uses: modules, attributes and keys.

A ComfyUI upgrade has this folder to check, and the families' records. Other code reaches ComfyUI through
these functions, or through the attributes that `objects.pyi` declares.

`flags`, `folders`, `memory` and `server` load with the plugin, where a failure would hide every node. So they
import only ComfyUI's core, and look up any other name in the function that uses it.
"""
