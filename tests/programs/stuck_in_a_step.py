"""A rank of `wan-sp train` whose third step never returns to Python, as in a collective that hangs."""

import hashlib
import sys
from pathlib import Path

from wan_sp.cli.main import main
from wan_sp.training import loop

learning_rate = loop.learning_rate


def stuck(config, step):
    if step == 3:
        Path("stuck").touch()
        hashlib.pbkdf2_hmac("sha512", b"", b"", 2**31 - 1)
    return learning_rate(config, step)


loop.learning_rate = stuck
sys.exit(main(["train", sys.argv[1], "--devices", "cpu"]))
