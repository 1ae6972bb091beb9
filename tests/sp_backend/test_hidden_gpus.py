"""The listing of GPUs with a real driver. `tests/nodes/test_gpus.py` has the rest, with a simulated one."""

import json

import pytest
import torch

from support.processes import python
from wan_sp.sp_backend import list_gpus
from wan_sp.sp_backend.hidden_gpus import gpu_of


@pytest.mark.gpu
@pytest.mark.skipif(bool(torch.version.hip), reason="needs NVIDIA's driver")
def test_the_driver_lists_the_gpus_as_torch_does(tmp_path):
    expected = [list(gpu_of(torch.device("cuda", index))) for index in range(torch.cuda.device_count())]
    assert json.loads(python(list_gpus.__file__, cwd=tmp_path).stdout) == expected
