"""What the reference says when it cannot give a value."""


class NoReference(Exception):
    """There is no formula, or an input is lacking. `needs` names the recorder keyword that would bring it."""

    def __init__(self, reason: str, needs: str = "") -> None:
        super().__init__(reason)
        self.reason, self.needs = reason, needs
