"""Prints the seconds in which huggingface_hub creates, runs and kills N pooled sandboxes."""

import sys
import time
from concurrent.futures import ThreadPoolExecutor

from huggingface_hub import SandboxPool


def lifecycle(pool: SandboxPool) -> None:
    sandbox = pool.create()
    sandbox.run(["true"])
    sandbox.kill()


with SandboxPool(warm_up=6) as pool, ThreadPoolExecutor(64) as threads:
    began = time.monotonic()
    list(threads.map(lifecycle, [pool] * int(sys.argv[1])))
    print(time.monotonic() - began)
