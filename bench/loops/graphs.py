"""Graphs."""

import heapq

import numpy as np

from bench.loops.field import Field

programs = Field()


def _road_lengths(rng, n):
    lengths = np.where(rng.random((n, n)) < 0.3, rng.uniform(1, 10, (n, n)), np.inf)
    np.fill_diagonal(lengths, 0)
    return (lengths,)


@programs.add(_road_lengths, small=5, full=70)
def floyd_warshall(dist):
    """Turns a matrix of edge lengths into one of shortest distances, in place."""
    n = len(dist)
    for k in range(n):
        for i in range(n):
            for j in range(n):
                if dist[i, k] + dist[k, j] < dist[i, j]:
                    dist[i, j] = dist[i, k] + dist[k, j]


def _adjacency_lists(rng, n):
    offsets = np.concatenate([[0], np.cumsum(rng.integers(2, 9, n))])
    return offsets, rng.integers(0, n, offsets[-1]), rng.uniform(1, 10, offsets[-1]), 0


@programs.add(_adjacency_lists, small=8, full=20_000)
def dijkstra(offsets, targets, weights, source):
    dist = np.full(len(offsets) - 1, np.inf)
    dist[source] = 0.0
    heap = [(0.0, source)]
    while heap:
        d, u = heapq.heappop(heap)
        if d > dist[u]:
            continue
        for edge in range(offsets[u], offsets[u + 1]):
            v = targets[edge]
            if d + weights[edge] < dist[v]:
                dist[v] = d + weights[edge]
                heapq.heappush(heap, (dist[v], v))
    return dist


def find(parent, node):
    while parent[node] != node:
        parent[node] = parent[parent[node]]
        node = parent[node]
    return node


@programs.add(lambda rng, n: (n, rng.integers(0, n, (5 * n, 2)), rng.random(5 * n)), small=6, full=10_000)
def kruskal(nodes, edges, weights):
    """Returns the weight of a minimum spanning forest, and a mask of its edges."""
    parent = np.arange(nodes)
    size = np.ones(nodes, dtype=np.int64)
    chosen = np.zeros(len(edges), dtype=np.bool_)
    total, components = 0.0, nodes
    for edge in np.argsort(weights):
        u, v = edges[edge]
        a, b = find(parent, u), find(parent, v)
        if a == b:
            continue
        if size[a] < size[b]:
            a, b = b, a
        parent[b] = a
        size[a] += size[b]
        chosen[edge] = True
        total += weights[edge]
        components -= 1
        if components == 1:
            break
    return total, chosen


def _friendships(rng, n):
    upper = np.triu(rng.random((n, n)) < 4 / n, 1)
    return (upper | upper.T,)


@programs.add(_friendships, small=8, full=500)
def closeness_centrality(adjacent):
    """Searches breadth first from every node, a whole level at a time."""
    n = len(adjacent)
    closeness = np.zeros(n)
    for source in range(n):
        visited = np.zeros(n, dtype=bool)
        visited[source] = True
        frontier = visited.copy()
        depth = total = 0
        while frontier.any():
            depth += 1
            frontier = adjacent[frontier].any(axis=0) & ~visited
            visited |= frontier
            total += depth * frontier.sum()
        if total > 0:
            closeness[source] = (visited.sum() - 1) / total
    return closeness
