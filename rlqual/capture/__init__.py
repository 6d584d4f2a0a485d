"""What runs inside a trainer, and writes its evidence. `rlqual.recorder` is its public face."""

SESSION_VARIABLE = "RLQUAL_SESSION"
RECORDING_VARIABLE = "RLQUAL_RECORDING"  # set once a process records, so that its children are left alone
REPLAY_TOKENS = 32_768  # of one update, prompts included, unless the user gives another budget
COST = "cost: "  # marks a line of progress that stays on the screen
JOIN_SECONDS = 300.0  # for the first process of a command to report, and then for each rank
