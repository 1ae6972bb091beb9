"""The table of attention kernels, against diffusers' own names."""

import subprocess
import sys

from diffusers.models.attention_dispatch import AttentionBackendName

from wan_sp.ops import attention

BACKENDS = [backend.value for backend in AttentionBackendName]


def test_every_kernel_has_the_name_that_diffusers_gives_it_or_is_added():
    assert set(attention.KERNELS) - set(BACKENDS) == {kernel.name for kernel in attention.ADDED}


def test_diffusers_variants_of_sage_and_int8_are_8_bit_but_are_not_trusted_with_a_log_sum_exp():
    variants = [name for name in BACKENDS if ("sage" in name or "int8" in name) and name != "sage"]
    assert {name for name in BACKENDS if attention.is_8_bit(name)} == {"sage", *variants}
    assert variants
    assert not any(map(attention.gives_lse, variants))


def test_the_options_read_it_without_importing_torch():
    code = "import sys, wan_sp.models.options; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
