"""All ranks in one process."""

from hyper_parallel.base import Array, Framework, LayoutError
from hyper_parallel.layout import DeviceMesh
from hyper_parallel.transport.base import Collective, Post, Transport, parts_of
from hyper_parallel.transport.handle import Handle

MAX_SIMULATED_RANKS = 1024


class SimulatedTransport(Transport):
    """Hosts every rank, and does each collective with the framework's local ops."""

    name = "simulated"

    def hosted(self, mesh: DeviceMesh) -> tuple[int, ...]:
        if len(mesh.rank_list) > MAX_SIMULATED_RANKS:
            raise LayoutError(
                f"{mesh} has {mesh.size()} ranks, but one process simulates at most {MAX_SIMULATED_RANKS}. Use a "
                "smaller mesh, start real ranks with a launcher, or study this one with hp.dry_run."
            )
        return mesh.rank_list

    def run(self, collective: Collective, xp: Framework, posts: list[Post]) -> list[Array]:
        by_rank = {post.rank: post for post in posts}
        results: dict[int, Array] = {}
        for group in dict.fromkeys(post.group for post in posts):
            results.update(zip(group, _run_group(collective, xp, [by_rank[rank] for rank in group])))
        return [results[post.rank] for post in posts]

    def start(self, collective: Collective, xp: Framework, posts: list[Post]) -> Handle[list[Array]]:
        """The data moves at the last moment, so that a write which comes too early shows."""
        return Handle(lambda: self.run(collective, xp, posts))


def _run_group(collective: Collective, xp: Framework, posts: list[Post]) -> list[Array]:
    def combined(parts: list[Array]) -> Array:
        flat = xp.concat(parts, 0)
        if collective.reduction is None:
            return flat
        stacked = xp.reshape(flat, (len(parts), parts[0].shape[0]))
        return xp.reduce_first(stacked, collective.reduction) if flat.shape[0] else flat

    if collective.kind in ("all_reduce", "all_gather", "broadcast"):
        result = combined([post.buffer for post in posts])
        return [result, *(xp.clone(result) for _ in posts[1:])]
    outgoing = [parts_of(xp, post.buffer, post.send_counts) for post in posts]
    return [combined(list(parts)) for parts in zip(*outgoing)]
