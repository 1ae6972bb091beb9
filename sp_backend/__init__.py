"""The distributed backend: ranks, collectives, Ulysses attention and the worker pool.

It imports only torch.
"""
