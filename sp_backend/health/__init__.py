"""Telling a rank that is slow from one that is stuck, and ending ranks that nobody waits for.

pulse     what a rank is doing, seen from a second thread in it
watchdog  the verdict on some ranks, and its deadline
parent    ending with the process that started this one
launched  the same watch over ranks that torchrun started
hosts     the watch that the launchers of several hosts keep on each other

Only the last two import torch, so that a worker is watched from its first moment.
"""
