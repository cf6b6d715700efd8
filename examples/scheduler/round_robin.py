"""A scheduler of your own: each new input goes to the next node in turn, and stays there."""

from collections.abc import Sequence

from edgenet import Choice, Step


class RoundRobin:
    def __init__(self) -> None:
        self.turn = 0

    def choose(self, step: Step, choices: Sequence[Choice]) -> Choice | None:
        if step.stage > 0:
            return next((choice for choice in choices if choice.codec is None), None)
        self.turn += 1
        return sorted(choices, key=lambda choice: choice.node)[self.turn % len(choices)]
