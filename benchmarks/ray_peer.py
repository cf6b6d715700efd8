"""Ray Serve's side of the benchmarks. `harness.on_ray` runs it, and reads the last line that it prints."""

import asyncio
import json
import statistics
import sys
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

import hops
import ray
from harness import FLEETS, RATES
from ray import serve
from workers import Worker, play, queue_limit, schedule_of

from edgenet.bundle.manifest import open_bundle

QUIET = {"logging_config": {"enable_access_log": False, "log_level": "ERROR"}, "ray_actor_options": {"num_cpus": 0}}


@serve.deployment(max_ongoing_requests=100, **QUIET)
class Empty:
    async def __call__(self, payload: bytes) -> bytes:
        return b"ok"


@serve.deployment(max_ongoing_requests=100, **QUIET)
class Board:
    """It turns pictures away itself, as the MQTT workers do. Ray's own limits make its router wait and try again."""

    def __init__(self, folder: str, exits: bool) -> None:
        self._worker, self._thread = Worker(folder, exits), ThreadPoolExecutor(1)
        self._places = asyncio.Semaphore(queue_limit(open_bundle(folder), exits) + 1)

    async def __call__(self, picture: bytes) -> str:
        if self._places.locked():
            return ""
        async with self._places:
            return await asyncio.wrap_future(self._thread.submit(self._worker.answer, picture))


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


def on_time(folder: str, pictures: str) -> Iterator[tuple[int, int, bool, float]]:
    loop, replies = asyncio.new_event_loop(), {}
    threading.Thread(target=loop.run_forever, daemon=True).start()

    async def ask(number: int, picture: bytes) -> None:
        replies[number] = (await handle.remote(picture), time.perf_counter())

    for devices in FLEETS:
        for exits in (False, True):
            board = Board.options(num_replicas=devices).bind(folder, exits)
            handle = serve.run(board, route_prefix=None)
            for rate in RATES:
                schedule = schedule_of(folder, pictures, rate)
                warm_up = schedule.inputs.read(schedule.inputs.names[0])
                for _ in range(3 * devices):
                    asyncio.run_coroutine_threadsafe(ask(0, warm_up), loop).result()
                share = play(schedule, lambda *job: asyncio.run_coroutine_threadsafe(ask(*job), loop), replies)
                yield devices, rate, exits, share
            serve.delete("default")


if __name__ == "__main__":
    ray.init(include_dashboard=False, _node_ip_address="127.0.0.1", log_to_driver=False, object_store_memory=200 << 20)
    serve.start(proxy_location="Disabled")
    if sys.argv[1] == "hops":
        figures = asyncio.run(hop_figures(serve.run(Empty.bind(), route_prefix=None)))
    else:
        figures = list(on_time(*sys.argv[2:]))
    serve.shutdown()
    ray.shutdown()
    print(json.dumps(figures))
