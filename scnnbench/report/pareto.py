"""The Pareto front of cost and accuracy, for points that are known only within intervals."""

from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class ParetoPoint:
    """The (low, high) bounds of a cost and of an accuracy."""

    cost: tuple[float, float]
    accuracy: tuple[float, float]
    accuracy_id: str | None = None  # equal for two points whose accuracy is the same quantity

    def dominates(self, other: "ParetoPoint") -> bool:
        """Return whether this is no worse in both and better in one, for all values in bounds."""
        cost_margin = other.cost[0] - self.cost[1]
        is_shared = self.accuracy_id is not None and self.accuracy_id == other.accuracy_id
        accuracy_margin = 0 if is_shared else self.accuracy[0] - other.accuracy[1]
        return min(cost_margin, accuracy_margin) >= 0 and max(cost_margin, accuracy_margin) > 0


def find_pareto_front(points: Sequence[ParetoPoint]) -> list[bool]:
    """Return, for each point, whether no other point dominates it."""
    front: list[ParetoPoint] = []
    # Dominance is transitive, and a point sorts after every point that dominates it.
    for point in sorted(set(points), key=lambda point: (point.cost, -point.accuracy[0])):
        if not any(other.dominates(point) for other in front):
            front.append(point)
    members = set(front)
    return [point in members for point in points]
