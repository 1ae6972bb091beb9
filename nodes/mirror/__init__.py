"""Call by copy and restore: run a call in the workers as if it ran on the caller's own objects.

The caller's objects are the only true ones. Each call copies them out, and its changes are applied back to
them in place. So patches keep their state, and whoever holds them sees it.

caller      sends a call, and applies what comes back
callee      receives it in a worker, and finds what it changed
policy      what is copied, and what stays
pickling    copies objects, with plugins' code by value
functions   copies functions, with their shared state still shared
stand_ins   what a worker gets for an object that is sent only in part, or not at all
state       what an object holds, and how a change to that is found and applied
baseline    how layers, classes and modules differ from fresh ones
tensors     tensors by handle, each sent once
triton_kernels  a plugin's Triton kernels, which are made anew
"""
