"""Jobs that look at, or tamper with, a VAE in a worker."""

import torch

_decodes = []


def count_decodes(worker, vae):
    _decodes.clear()
    vae.model.decoder.register_forward_hook(lambda *_: _decodes.append(1))


def decodes(worker):
    return len(_decodes)


def resident_bytes(worker, vae):
    return vae._weights.resident_bytes


def exhaust_memory(worker, vae):
    def fail(*_):
        raise torch.OutOfMemoryError("CUDA out of memory.")

    vae.model.decoder.register_forward_hook(fail)
