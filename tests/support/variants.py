"""Variants for the benchmark that go wrong. Workers import them from here."""

import torch

from wan_sp.tools.measure.benchmark import forward


def attend_locally(model, case, mesh):
    """As if each half of the tokens never saw the other's keys."""
    for block in model.blocks:
        block.attn1.register_forward_pre_hook(_mask_the_other_half)
    return forward(model, case, mesh)


def _mask_the_other_half(attention, args):
    x, context, _, rotary = args
    half = torch.arange(x.shape[1], device=x.device) % 2
    return x, context, (half[:, None] == half)[None, None], rotary


def run_out_on_the_first_rank(model, case, mesh):
    """The others are left in a collective."""

    def work():
        if mesh.sp.is_leader:
            raise torch.OutOfMemoryError("CUDA out of memory")
        mesh.sp.barrier()

    return work
