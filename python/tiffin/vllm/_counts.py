"""The connector's counters, between two collections by vLLM."""


class Counts:
    def __init__(self) -> None:
        self._amounts: dict[str, float] = {}

    def add(self, **amounts: float) -> None:
        for name, amount in amounts.items():
            self._amounts[name] = self._amounts.get(name, 0) + amount

    def take(self) -> dict[str, float]:
        amounts, self._amounts = self._amounts, {}
        return amounts
