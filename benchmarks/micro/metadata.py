"""Measures the node's memory for each object, beyond the object's key and value."""

from tiffin.bench.compare.metadata import filled_node
from tiffin.bench.figures import Figure, summarise


def _bytes_per_object(program: str, objects: int, chained: bool) -> float:
    with filled_node(program, objects, chained) as (_, cost):
        return cost


def measure(program: str, objects: int) -> list[Figure]:
    return [
        summarise(
            f"metadata, {objects:,} {kind}", "B", [_bytes_per_object(program, objects, chained)]
        )
        for kind, chained in (("named objects", False), ("chained blocks", True))
    ]
