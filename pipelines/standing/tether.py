"""Dagster's command line, interrupted when its standard input closes: so a killed `rlqual ui` leaves no daemon."""

import os
import runpy
import signal
import threading


def _interrupt_at_end(descriptor: int) -> None:
    os.read(descriptor, 1)
    os.kill(os.getpid(), signal.SIGINT)


if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background job inherits it ignored
    threading.Thread(target=_interrupt_at_end, args=[os.dup(0)], daemon=True).start()
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)  # what Dagster starts must not wait on that pipe
    runpy.run_module("dagster", run_name="__main__")
