"""Starts two workers, keeps them busy, prints their ids, and ends with its input, closing nothing."""

import sys

from support import ranks
from wan_sp.sp_backend.devices import CPU

two = ranks.Ranks([CPU, CPU])
two.pool.submit(ranks.nothing).result()
two.pool.submit(ranks.spin)
print(*two.pool.pids, flush=True)
sys.stdin.read()
