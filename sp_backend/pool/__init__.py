"""The launcher: starts, calls, watches and replaces worker processes.

pool      what callers use: calls, generations, and objects that live in the workers
crew      one set of workers, from their start to their first failure
process   one worker's process and pipes
remedies  what to try when the workers cannot reach each other
results   the answer to a call
worker    the loop that a worker runs
boot      the script that starts one
packing   values as buffers
channel   buffers over a pipe

This file imports nothing, so that a worker can watch its parent before it imports torch.
"""
