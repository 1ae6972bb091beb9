"""A pool of worker processes: it starts, calls, monitors and replaces them.

pool            what callers use: calls, sessions, and handles to objects in the workers
replay_log      the jobs that give fresh workers an object as it is now
worker_group    one set of workers, from their start to their first failure
process         one worker's process and pipes
nccl_fallbacks  what to try when the workers cannot reach each other
log_relay       passes the workers' log records to the caller
symptoms        classifies a worker's exception
future          the result of a call
worker          the loop that a worker runs
boot            the script that starts a worker
serialization   values as buffers
channel         buffers over a pipe
shared_tensor   a tensor that the caller and the workers all map
host_writer     copies a GPU's results there in the background

This file imports nothing, so that a worker can watch its parent before it imports torch.
"""
