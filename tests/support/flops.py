"""Count FLOPs with torch's own counter."""

from torch.utils.flop_counter import FlopCounterMode

from wan_sp.tools.planner.counting import CPU_FORMULAS


def count_flops(work):
    with FlopCounterMode(display=False, custom_mapping=CPU_FORMULAS) as counter:
        work()
    return counter.get_total_flops()
