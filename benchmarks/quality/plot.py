"""Plots accuracy and KL divergence against the time to first token."""

from itertools import groupby
from typing import TYPE_CHECKING

import matplotlib
from matplotlib.figure import Figure

if TYPE_CHECKING:
    from benchmarks.quality.study import Outcome


def draw(outcomes: "list[Outcome]", path: str) -> None:
    figure = Figure(figsize=(9, 3.6), layout="constrained")
    panels = {"accuracy": "accuracy", "divergence": "KL from a full prefill, in nats"}
    for axes, (field, title) in zip(figure.subplots(1, 2), panels.items(), strict=True):
        for number, (name, set_outcomes) in enumerate(
            groupby(outcomes, lambda each: each.questions)
        ):
            points = sorted(
                (each.time.ratio or 0, getattr(each, field), each.method) for each in set_outcomes
            )
            times, values, _ = zip(*points, strict=True)
            axes.plot(times, values, "o-" if number == 0 else "s:", label=name)
            for time, value, method in points if number == 0 else ():
                label = method.removeprefix("repair ").removesuffix(" prefill")
                axes.annotate(label, (time, value), xytext=(4, 6), textcoords="offset points")
        axes.set(title=title, xlabel="time to first token, against a full prefill", xlim=(0, 1.1))
        axes.set_ylim(0, 1 if field == "accuracy" else None)
        axes.grid(alpha=0.3)
    figure.axes[0].legend(loc="lower right", title="questions")
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "tiffin"}):
        figure.savefig(path, metadata={"Date": None, "Creator": None})
