"""Record where a rank's time goes: in work, in transfers, and in waiting for them.

recorder  one rank's recorder, which its groups tell of each transfer
clock     the host's time, or a GPU's
log       what a rank has recorded, in bounded memory

`tools/profiler` collects these logs and reports them.
"""
