import torch

from support.ranks import TIMEOUT, job
from wan_sp.sp_backend.devices import CPU
from wan_sp.sp_backend.torch_settings import TorchSettings


def switches(worker, torch_settings):
    with torch_settings.applied(CPU):
        matmul = torch.backends.cuda.matmul
        return matmul.allow_fp16_accumulation, torch.backends.cudnn.benchmark


def test_workers_follow_the_callers_switches_for_speed_on_and_off_again(ranks):
    plain = TorchSettings.capture(CPU)
    torch.backends.cuda.matmul.allow_fp16_accumulation = torch.backends.cudnn.benchmark = True
    try:
        fast = TorchSettings.capture(CPU)
    finally:
        torch.backends.cuda.matmul.allow_fp16_accumulation = torch.backends.cudnn.benchmark = False
    for torch_settings, expected in ((fast, True), (plain, False)):
        assert ranks(2).pool.submit(*job(switches), torch_settings).result(TIMEOUT) == [(expected,) * 2] * 2
