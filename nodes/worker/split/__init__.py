"""Run ComfyUI's own forward with its tokens split over ranks, on `sp_backend.sharded`.

`splitter` is the way in. It opens a `ForwardContext`, which the functions that `bindings` rebinds look up.
"""
