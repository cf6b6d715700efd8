"""Ray Serve's side of the benchmarks. `harness.on_ray` runs it, and reads the last line that it prints."""

import asyncio
import json
import statistics
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

import hops
import ray
from ray import serve
from workers import REPLICAS, Case, Worker, play, schedule_of

QUIET = {"logging_config": {"enable_access_log": False, "log_level": "ERROR"}, "ray_actor_options": {"num_cpus": 0}}


@serve.deployment(max_ongoing_requests=100, **QUIET)
class Empty:
    async def __call__(self, payload: bytes) -> bytes:
        return b"ok"


@serve.deployment(max_ongoing_requests=100, **QUIET)
class Board:
    """It turns pictures away itself, as the MQTT workers do. Ray's own limits make its router wait and try again."""

    def __init__(self, folder: str) -> None:
        self._worker, self._thread = Worker(folder), ThreadPoolExecutor(1)

    async def __call__(self, job: bytes) -> str:
        return await asyncio.wrap_future(self._thread.submit(self._worker.answer, job))


async def hop_figures(handle: serve.handle.DeploymentHandle) -> list[float]:
    payload = hops.TENSOR.tobytes()

    async def calls(count: int) -> float:
        times = []
        for _ in range(count):
            started = time.perf_counter()
            await handle.remote(payload)
            times.append(time.perf_counter() - started)
        return 1000 * statistics.median(times)

    await calls(200)
    one_ms, started = await calls(hops.CALLS), time.perf_counter()
    await asyncio.gather(*(calls(hops.CALLS // hops.IN_FLIGHT) for _ in range(hops.IN_FLIGHT)))
    return [one_ms, hops.CALLS / (time.perf_counter() - started)]


def on_time(folder: str, pictures: str, cases: Sequence[Case]) -> Iterator[float]:
    loop, replies = asyncio.new_event_loop(), {}
    threading.Thread(target=loop.run_forever, daemon=True).start()
    handle = serve.run(Board.options(num_replicas=REPLICAS).bind(folder), route_prefix=None)

    async def ask(number: int, job: bytes) -> None:
        replies[number] = (await handle.remote(job), time.perf_counter())

    def score(rate: int, seed: int, thresholds: Sequence[float] | None) -> float:
        schedule = schedule_of(folder, pictures, rate, seed)
        return play(schedule, thresholds, lambda *job: asyncio.run_coroutine_threadsafe(ask(*job), loop), replies)

    score(*cases[0])  # To warm it up.
    return (score(*case) for case in cases)


if __name__ == "__main__":
    ray.init(include_dashboard=False, _node_ip_address="127.0.0.1", log_to_driver=False, object_store_memory=200 << 20)
    serve.start(proxy_location="Disabled")
    if sys.argv[1] == "hops":
        figures = asyncio.run(hop_figures(serve.run(Empty.bind(), route_prefix=None)))
    else:
        figures = list(on_time(*sys.argv[2:4], json.loads(sys.argv[4])))
    serve.shutdown()
    ray.shutdown()
    print(json.dumps(figures))
