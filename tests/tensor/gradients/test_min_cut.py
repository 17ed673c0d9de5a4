import itertools
import math
import random

from hyper_parallel.tensor.gradients.min_cut import Network


def test_the_cut_is_the_cheapest_of_all_and_has_the_smallest_far_side():
    rng, vertices = random.Random(0), range(1, 7)
    sides = [set(side) for size in range(7) for side in itertools.combinations(vertices, size)]
    for _ in range(60):
        edges = {
            pair: rng.choice([1, 2, 5, math.inf]) for pair in rng.sample(list(itertools.combinations(range(7), 2)), 9)
        }
        sinks, network = {vertex: rng.randrange(5) for vertex in vertices}, Network()
        for (tail, head), capacity in edges.items():
            network.connect(tail, head, capacity)
        costs = [
            sum(capacity for (tail, head), capacity in edges.items() if head in far and tail not in far)
            + sum(cost for sink, cost in sinks.items() if sink not in far)
            for far in sides
        ]
        assert network.cut_off(0, sinks) == sides[costs.index(min(costs))]
