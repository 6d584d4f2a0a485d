"""`rlqual` with the fork launcher in Ray's place: the same driver, in a process that starts sooner."""

import rlqual.workers
from rlqual.cli import main

if __name__ == "__main__":
    rlqual.workers.RayLauncher = lambda recipe: rlqual.workers.ForkLauncher()
    main()
