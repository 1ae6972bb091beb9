"""Tell a slow rank from a stuck one, and end ranks whose parent has gone.

heartbeat  what a rank is doing, sampled from a second thread in it
watchdog   decides from the heartbeats that ranks are stopped or deadlocked
parent     ends this process with the one that started it

None imports torch, so that a worker is watched from its first moment.
"""
