"""The cheapest way to pair rows with columns, by shortest augmenting paths. An agent has no SciPy for this."""

import numpy as np

from edgenet.model.tasks.boxes import Array


def assign(costs: Array) -> dict[int, int]:
    """By column, its row, such that the sum of the pairs' costs is least. Only a cost under 0 is worth a pair."""
    rows = np.flatnonzero((costs < 0).any(axis=1))
    count, width = len(rows), costs.shape[1]
    # Each row has one more column of its own, which stands for having no pair.
    table = np.full((count, width + count), np.inf)
    table[:, :width] = np.where(costs[rows] < 0, costs[rows], np.inf)
    table[np.arange(count), width + np.arange(count)] = 0
    prices, owners = np.zeros(width + count), np.full(width + count, -1)
    for row in range(count):
        _add(table, row, prices, owners)
    return {column: int(rows[owner]) for column, owner in enumerate(owners[:width].tolist()) if owner >= 0}


def _add(table: Array, row: int, prices: Array, owners: Array) -> None:
    """Gives the row a column, and moves earlier rows to other columns where that is cheapest."""
    distances, is_done = table[row] - prices, np.zeros(len(prices), bool)
    # For each column, the column whose owner would move to it. -1 stands for the new row.
    sources = np.full(len(prices), -1)
    while (owner := owners[column := int(np.where(is_done, np.inf, distances).argmin())]) >= 0:
        is_done[column] = True
        onward = distances[column] + table[owner] - prices - (table[owner, column] - prices[column])
        is_nearer = (onward < distances) & ~is_done
        distances[is_nearer], sources[is_nearer] = onward[is_nearer], column
    prices[is_done] += distances[is_done] - distances[column]
    while (source := sources[column]) >= 0:
        owners[column], column = owners[source], source
    owners[column] = row
