"""`tether PID FOLDER MODULE ARG...` runs a module until process PID ends, so a killed `rlqual ui` leaves nothing.

The module's temporary files go into FOLDER, which is private: Dagster puts its code servers' sockets among them.
"""

import os
import runpy
import signal
import sys
import tempfile

from rlqual.watchdog import on_death

if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background job inherits it ignored
    on_death(int(sys.argv.pop(1)), lambda: os.kill(os.getpid(), signal.SIGINT))
    tempfile.tempdir = sys.argv.pop(1)  # not TMPDIR, which runs would inherit
    runpy.run_module(sys.argv.pop(1), run_name="__main__")
