"""Predict the other families' forwards on GPUs, from traces of the real models at the planner's rates.

Both sides have their weights on the GPU, 8-bit matmuls and 8-bit attention.
"""

import functools
from typing import Any
from unittest import mock

from wan_sp.tools.measure.table import markdown
from wan_sp.tools.planner.hardware import Machine, Rates, named_machine
from wan_sp.tools.planner.predictor import group_rates
from wan_sp.tools.planner.simulator import Trace, play

FORMS = {
    "ltxv": "LTXV from an image",
    "ltx23": "LTX-2.3 from an image",
    "h3": "H3 from text",
    "h3 small": "H3 at its template's size",
    "hunyuan": "HunyuanVideo 1.5 from an image",
}
MACHINES = ("2x4090", "x16"), ("2x4090", "x16,x4"), ("4x4090", "x16")


@functools.cache
def _case(family: str) -> Any:
    from testbed.comfyui.family_cost import RealCase

    return RealCase(FORMS[family], is_int8=family.startswith("h3"))


def _trace(family: str, machine: Machine | None = None, exchange: str = "auto") -> Trace:
    """Trace stock, or the first rank of a machine with the exchange that it would choose."""
    from testbed.comfyui.split_cost import work_of
    from wan_sp.nodes.worker.split import whole_input

    if machine is None:
        return work_of(_case(family))[0].trace
    measured = group_rates([gpu.rates for gpu in machine.gpus], machine.link)
    with mock.patch.object(whole_input, "attends_in_8_bits", return_value=True):
        return work_of(_case(family), 0, len(machine.gpus), exchange, measured)[0].trace


def _in_8_bits(machine: Machine) -> Rates:
    gpu = machine.gpus[0].rates
    return gpu._replace(matmul=gpu.fp8_matmul, convolution=gpu.fp8_matmul, attention=gpu.sage)


def link_over_one_card(family: str, slots: str) -> float:
    """Return the time for which the input exchange keeps two RTX 4090s' link busy, over one card's time."""
    machine = named_machine("2x4090", slots)
    transfer = _trace(family, machine, "input").sent / machine.link.rate
    return transfer / _in_8_bits(machine).seconds(_trace(family).work)


def predict_families() -> None:
    """Predict the gain of splitting a forward of the other families, on RTX 4090s."""
    rows = []
    for family, form in FORMS.items():
        machines = [named_machine(*each) for each in MACHINES]
        rates, gains = _in_8_bits(machines[0]), []
        alone = rates.seconds(_trace(family).work)
        for machine in machines:
            ranks = len(machine.gpus)
            gains.append(
                alone / play([_trace(family, machine)] * ranks, [rates] * ranks, machine.link).seconds
            )
        rows.append([form, f"{alone:.2f} s", *(f"{gain:.2f}x" for gain in gains)])
    print(markdown(["Predicted for a forward", "On one", *map(" in ".join, MACHINES)], rows))
