"""`tether FOLDER MODULE ARG...` runs a module until its standard input closes, so a killed `rlqual ui` leaves nothing.

The module's temporary files go into FOLDER, which is private: Dagster puts its code servers' sockets among them.
"""

import os
import runpy
import signal
import sys
import tempfile
import threading


def _interrupt_at_end(descriptor: int) -> None:
    os.read(descriptor, 1)
    os.kill(os.getpid(), signal.SIGINT)


if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background job inherits it ignored
    threading.Thread(target=_interrupt_at_end, args=[os.dup(0)], daemon=True).start()
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)  # what Dagster starts must not wait on that pipe
    tempfile.tempdir = sys.argv.pop(1)  # not TMPDIR, which runs would inherit
    runpy.run_module(sys.argv.pop(1), run_name="__main__")
