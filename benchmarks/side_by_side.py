"""On-time accuracy of real processes on emulated boards: edgenet, Ray Serve, and an MQTT shared subscription."""

import sys
import time
from collections.abc import Iterator

from harness import BOARDS, FLEETS, HERE, RATES, SHARED, Bench, on_ray, points, running, secured_broker
from workers import SECONDS, connected, play, schedule_of

from edgenet.transport.broker import LocalBroker


def shared_subscription(bench: Bench, devices: int, exits: bool) -> Iterator[tuple[int, int, bool, float]]:
    replies: dict[int, tuple[str, float]] = {}

    def on_label(number: str, label: bytes) -> None:
        replies[int(number)] = (label.decode(), time.perf_counter())

    with LocalBroker("mosquitto") as broker:
        port = broker.address.port
        command = [sys.executable, HERE / "workers.py", bench.bundle, port, "exits" if exits else "whole"]
        with running(*[command] * devices) as workers:
            for worker in workers:
                worker.stdout.readline()
            client = connected(port, "label/+", on_label)
            for rate in RATES:
                schedule = schedule_of(bench.bundle, bench.pictures, rate)
                yield (
                    devices,
                    rate,
                    exits,
                    play(schedule, lambda n, data: client.publish(f"picture/{n}", data), replies),
                )
            client.disconnect()


def measure(bench: Bench) -> None:
    shares: dict[str, dict[tuple[int, int], float]] = {"edgenet": {}}
    checks, secured = [], []
    for devices, fleet in FLEETS.items():
        for rate in RATES:
            feed = {"rate": rate, "count": rate * SECONDS}
            runs = [bench.run(fleet, [*BOARDS, SHARED], real, **feed) for real in (True, False)]
            shares["edgenet"][devices, rate] = runs[0].on_time_accuracy
            rates = [f"{run.throughput_per_s:.1f}" for run in runs]
            checks.append((devices, rate, *rates, *(points(run.on_time_accuracy) for run in runs)))
            if devices == 3:
                with secured_broker([fleet], ["cam1", "nano2", "nano3"]) as address:
                    run = bench.run(fleet, [*BOARDS, SHARED, f"brokers={address}"], True, **feed)
                secured.append((rate, points(runs[0].on_time_accuracy), points(run.on_time_accuracy)))
    bench.table("On-time accuracy of three emulated boards, with TLS", ("Inputs/s", "Plain", "TLS"), secured)
    header = ("Devices", "Inputs/s", "Answers/s, real", "Simulated", "On time, real", "Simulated")
    bench.table("The simulator against real processes", header, checks)
    workers = [row for count in FLEETS for exits in (False, True) for row in shared_subscription(bench, count, exits)]
    for peer, rows in (("Ray Serve", on_ray("on_time", bench.bundle, bench.pictures)), ("MQTT workers", workers)):
        for devices, rate, exits, share in rows:
            shares.setdefault(peer + ", exits" * exits, {})[devices, rate] = share
    rows = [(*cell, *(points(column[cell]) for column in shares.values())) for cell in shares["edgenet"]]
    bench.table("On-time accuracy, real processes on emulated boards", ("Devices", "Inputs/s", *shares), rows)
    for devices in FLEETS:
        series = {name: [(rate, 100 * column[devices, rate]) for rate in RATES] for name, column in shares.items()}
        bench.plot(
            f"side-by-side-{devices}", series, f"Inputs a second, on {devices} emulated boards", "Right on time, %"
        )
