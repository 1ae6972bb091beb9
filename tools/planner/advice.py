"""Say when several GPUs are predicted to lose to one, and what would help."""

from collections.abc import Iterator, Sequence

from wan_sp.tools.planner.hardware import Machine
from wan_sp.tools.planner.planner import Candidate, Planner

_FASTER_LINKS = (2, 4, 8, 16, 64)


def advice(planner: Planner, machine: Machine, candidates: Sequence[Candidate], stock: float) -> list[str]:
    """Return lines to print, or none if some number of GPUs beats both our one and `stock` seconds."""
    several = [each for each in candidates[1:] if not each.lacks]
    if not several:
        return []
    best = min(several, key=lambda each: each.seconds)
    alone = stock if candidates[0].lacks else min(stock, candidates[0].seconds)
    if best.seconds < alone:
        return []
    waiting = max(0, best.denoising.waiting) / best.denoising.seconds
    return [
        f"Several GPUs would lose to one: {len(best.gpus)} give {alone / best.seconds:.2f}x at best, "
        f"and wait for data in {waiting:.0%} of the denoising. What would help:",
        *(f"  - {remedy}" for remedy in _remedies(planner, machine, best, alone)),
    ]


def _remedies(planner: Planner, machine: Machine, best: Candidate, alone: float) -> Iterator[str]:
    link, forward = machine.link_among(best.gpus), planner.video.forward
    ranks = list(zip(best.speeds, best.gpus, strict=True))
    for faster in map(link.scaled, _FASTER_LINKS):
        if (seconds := planner.predict(ranks, faster, best.cfg_parallel).seconds) < alone:
            yield f"A wider slot. A link of {faster.rate / 1e9:.3g} GB/s would give {alone / seconds:.2f}x."
            if not forward.fp8_exchange:
                yield "--fp8-exchange, which sends fewer bytes, and is approximate."
            break
    if best.division.streamed or best.is_cold:
        yield "Smaller --weights, so that they stay on the GPUs."
    if forward.lora_rank and forward.fp8_matmul and not forward.in_comfyui:
        yield "A file with the LoRAs merged in. Beside an fp8 matmul they need products of their own."
    if min(best.speeds) < max(best.speeds):
        yield "GPUs that are nearer in speed."
    yield "A larger or longer video, which has more work for each byte that is sent."
    yield "A video on each GPU, where several are wanted."
