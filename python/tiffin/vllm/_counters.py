"""Accumulates the connector's counters until vLLM collects them."""


class Counters:
    def __init__(self) -> None:
        self._amounts: dict[str, float] = {}

    def add(self, **amounts: float) -> None:
        for name, amount in amounts.items():
            self._amounts[name] = self._amounts.get(name, 0) + amount

    def collect(self) -> dict[str, float]:
        amounts, self._amounts = self._amounts, {}
        return amounts
