import pytest
from torch import nn

from wan_sp.nodes.worker.block_methods import hook_other_methods


class Block(nn.Module):
    def forward(self, x):
        return self.forward_gen(x) + 1

    def forward_gen(self, x):
        return 6 / x


def test_hooks_run_once_around_whichever_method_the_model_calls():
    block, seen = Block(), []
    block.register_forward_pre_hook(lambda _, args: seen.extend(args))
    hook_other_methods(block)
    with pytest.raises(ZeroDivisionError):
        block.forward_gen(0)
    assert (block.forward_gen(2), block(3), seen) == (3, 3, [0, 2, 3])
