import torch
from torch.nn.attention import SDPBackend

from support.ranks import TIMEOUT, job
from wan_sp.models.torch_settings import TorchSettings
from wan_sp.sp_backend.devices import CPU


def switches(worker, torch_settings):
    with torch_settings.applied(CPU):
        matmul = torch.backends.cuda.matmul
        is_math_first = torch._C._get_sdp_priority_order()[0] == int(SDPBackend.MATH)
        return matmul.allow_fp16_accumulation, torch.backends.cudnn.benchmark, is_math_first


def test_workers_follow_the_callers_switches_for_speed_on_and_off_again(ranks):
    plain = TorchSettings.capture(CPU)
    torch.backends.cuda.matmul.allow_fp16_accumulation = torch.backends.cudnn.benchmark = True
    try:
        fast = TorchSettings.capture(CPU)._replace(sdpa_priority=("MATH", "FLASH_ATTENTION"))
    finally:
        torch.backends.cuda.matmul.allow_fp16_accumulation = torch.backends.cudnn.benchmark = False
    for torch_settings, expected in ((fast, True), (plain, False)):
        assert ranks(2).pool.submit(*job(switches), torch_settings).result(TIMEOUT) == [(expected,) * 3] * 2
