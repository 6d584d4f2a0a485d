"""What comes before a launch's own output: its command, and the start of Ray.

They are looked up by line, because a config that is cut off is given up on only after later launches have begun.
"""

from bisect import bisect_right
from dataclasses import dataclass

from rlqual.launchlogs.launch import Launch, family
from rlqual.launchlogs.pretty import Lines


@dataclass
class Command:
    launch: Launch
    traced: bool  # by the shell, rather than pasted by a person
    wrapper: bool  # it runs a shell script, so the real command may follow
    claimed: bool = False


@dataclass
class RayStart:
    line: int
    time: str | None
    claimed: bool = False


class Preludes:
    def __init__(self) -> None:
        self.commands: list[Command] = []
        self.starts: list[RayStart] = []
        self.arrays: dict[str, Lines] = {}  # a script's, word by word

    def awaits(self, launch: Launch) -> bool:
        """Whether this is the latest command, and no output has been matched to it."""
        return any(command.launch is launch and not command.claimed for command in self.commands[-1:])

    def idle_command(self) -> Command | None:
        """The latest command, if nothing has started since."""
        if not self.commands or (command := self.commands[-1]).claimed:
            return None
        return None if self.starts and self.starts[-1].line > command.launch.first_line else command

    def claim_command(self, framework: str, line: int) -> Launch | None:
        index = bisect_right(self.commands, line, key=lambda command: command.launch.first_line)
        if not index or (command := self.commands[index - 1]).claimed:
            return None
        # A second start of Ray is a second launch, whose command the log does not show.
        starts = self._starts_until(line) - self._starts_until(command.launch.first_line)
        command.claimed = starts < 2 and family(command.launch.framework) == family(framework)
        return command.launch if command.claimed else None

    def claim_start(self, line: int) -> RayStart | None:
        index = self._starts_until(line)
        if not index or (start := self.starts[index - 1]).claimed:
            return None
        start.claimed = True
        return start

    def _starts_until(self, line: int) -> int:
        return bisect_right(self.starts, line, key=lambda start: start.line)
