"""Covering arrays: few rows that still hold every pair, or every triple, of the factors' levels."""

from functools import cache
from itertools import combinations, product
from typing import TypeAlias

Level: TypeAlias = tuple[int, int]  # a factor's position, and the position of one of its levels
Row: TypeAlias = tuple[int, ...]


@cache
def covering(sizes: Row, crossed: Row, strength: int, conflicts: frozenset[tuple[Level, Level]]) -> list[Row]:
    """Rows of levels in which any ``strength`` of the ``crossed`` factors take every combination.

    The other factors add no rows: they take whichever levels make the most new pairs. No row holds both
    levels of a conflict, which names the earlier factor first. The result depends on the arguments alone.
    """
    levels = [[(factor, level) for level in range(size)] for factor, size in enumerate(sizes)]
    required = dict.fromkeys(
        combination
        for factors in combinations(crossed, min(strength, len(crossed)))
        for combination in product(*(levels[factor] for factor in factors))
        if conflicts.isdisjoint(combinations(combination, 2))
    )
    pairs_seen: set[tuple[Level, ...]] = set()
    rows: list[Row] = []

    def gain(level: Level, row: list[Level]) -> tuple[bool, int, int]:
        pairs = [(other, level) if other < level else (level, other) for other in row]
        covered = 0
        if level[0] in crossed:
            covered = sum(
                tuple(sorted((*rest, level))) in required for rest in combinations(row, strength - 1)
            )
        return conflicts.isdisjoint(pairs), covered, sum(pair not in pairs_seen for pair in pairs)

    while required:
        row = list(next(iter(required)))
        for factor in sorted(set(range(len(sizes))) - {factor for factor, _ in row}):
            # The first of equal candidates wins, so each row starts its search at another.
            start = (len(rows) + len(rows) // (factor + 2)) % sizes[factor]
            candidates = levels[factor][start:] + levels[factor][:start]
            row.append(max(candidates, key=lambda level: gain(level, row)))
        row.sort()
        for combination in combinations(row, min(strength, len(crossed))):
            required.pop(combination, None)
        pairs_seen.update(combinations(row, 2))
        rows.append(tuple(level for _, level in row))
    return rows
