import pytest
import torch

from wan_sp.nodes.host.usage import figures, hints
from wan_sp.nodes.protocol import Usage

GPUS = [torch.device("cuda", index) for index in (0, 2)]


def test_figures_name_each_gpu():
    assert list(figures(GPUS, [Usage(0.061, 3 * 2**29), Usage(0.5, 2**30)])) == [
        "GPU 0: 94% busy, 6% waiting, peak 1.5 GiB",
        "GPU 2: 50% busy, 50% waiting, peak 1.0 GiB",
    ]


@pytest.mark.parametrize(
    ("waits", "placement", "gathers", "words"),
    [
        ((0.05, 0.1), "replicate", {}, []),
        ((0.3, 0.4), "replicate", {}, ["slow link"]),
        ((0.4, 0.02), "shard", {}, ["GPU 2 holds the others up"]),
        ((0.0, 0.0), "offload", {}, ["offload"]),
        ((0.3, 0.3), "replicate", {"mix (Pack/a.py)": 80}, ["mix (Pack/a.py) gathers"]),
    ],
)
def test_a_hint_is_given_only_where_it_applies(waits, placement, gathers, words):
    given = hints(GPUS, [Usage(wait, 0) for wait in waits], placement, gathers)
    assert all(word in hint for word, hint in zip(words, given, strict=True))
