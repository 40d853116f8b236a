"""An extractor that fails in each way that native code can."""

import os
import signal


def extract(page):
    if page == "crash":
        os.kill(os.getpid(), signal.SIGSEGV)
    if page == "hang":
        sum(range(10**15))
    if page == "grow":
        bytearray(2 << 30)
    print("noise", flush=True)
    return str(os.getpid())
