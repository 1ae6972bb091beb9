"""`wan-sp selftest`: check and time wan-sp against stock diffusers and ComfyUI, on this machine's devices.

subject   the random model's files, and what stock makes of them
checks    what is checked, and how near to stock it must be
comfyui   the same for the ComfyUI nodes
delays    random delays in the workers, which turn a race between streams into a wrong result
runner    runs each check within its time, whatever becomes of the others
report    the outcome as Markdown
"""
