"""Where the ranks' time goes: in work, in transfers, and in waiting for them.

profile   what callers hold: read, reset and stop
taps      how a profile reaches its ranks, as one of them or through a pool
recorder  one rank's stopwatch, which its groups tell of each transfer
clock     the host's time, or a GPU's
log       what a rank has recorded, in bounded memory
report    the logs of all, as a table
trace     the same, as a file for Perfetto
"""
