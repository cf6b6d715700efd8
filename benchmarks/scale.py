"""What a node costs as its fleet grows, real and simulated."""

import concurrent.futures
import contextlib
import multiprocessing
import random
import tempfile
import time
import zipfile
from multiprocessing.synchronize import Barrier
from pathlib import Path
from typing import Any

import psutil
from harness import EDGENET, Bench, Row, running

import edgenet
from edgenet.fabric.topology.load import load_topology
from edgenet.fabric.transport.brokers.local import LocalBroker
from edgenet.fabric.wire.experiments import Feed
from edgenet.release import DEMO_IMAGES
from edgenet.research.lab.feeds.schedule import schedule_at
from edgenet.research.lab.reports.recorder import Recorder
from edgenet.research.lab.simulator.simulation import Simulation

SERVER_MS, PROCESSES = 20, 4
RATE = 0.7 * 1000 / SERVER_MS
SECONDS, KILL_AT_S, GRACE_S = 30, 8, 2


def be_sources(path: Path, names: list[str], share: float, ready: Barrier, reports: Any) -> None:
    """Reports each input's time and status, and this process's CPU seconds and memory for the agents."""
    with zipfile.ZipFile(DEMO_IMAGES) as archive:
        picture = archive.read(next(name for name in archive.namelist() if name.endswith(".png")))
    chance, me = random.Random(names[0]), psutil.Process()
    with contextlib.ExitStack() as stack:
        agents = [stack.enter_context(edgenet.Agent(path, names[0]))]
        before = me.memory_info().rss
        agents += [stack.enter_context(edgenet.Agent(path, name)) for name in names[1:]]
        for agent in agents:
            agent.wait_for_peers(60)
        ready.wait()
        sent, at_s, start_s, used_s = [], 0.0, time.monotonic(), time.process_time()
        while (at_s := at_s + chance.expovariate(RATE * share)) < SECONDS:
            time.sleep(max(0.0, start_s + at_s - time.monotonic()))
            sent.append((at_s, chance.choice(agents).submit(picture, wait=False)))
        concurrent.futures.wait([future for _, future in sent])
        outcomes = [(at_s, future.result().status) for at_s, future in sent]
        reports.put((outcomes, time.process_time() - used_s, (me.memory_info().rss - before) / (len(names) - 1)))
        ready.wait()


def real(folder: Path, sources: int) -> Row:
    """Sources hold only the first stage. One of the two servers is killed."""
    names, path = [f"cam{number}" for number in range(sources)], folder / f"star{sources}.toml"
    context = multiprocessing.get_context("spawn")
    ready, reports = context.Barrier(PROCESSES + 1), context.Queue()
    with LocalBroker("mosquitto") as broker:
        lines = [
            f'shape = "server"\nbrokers = "{broker.address}"\n[policy]\nthreshold = 1\nadapt = "none"\ncodec = "raw"'
        ]
        lines += [f'[nodes.{name}]\nrole = "source"\nstages = [0]\nthreads = 1' for name in names]
        lines += [f'[nodes.server{n}]\nrole = "server"\nthreads = 1\nemulate.model_ms = {SERVER_MS}' for n in (1, 2)]
        path.write_text("\n".join(lines))
        with running(*([*EDGENET, "agent", path, "--node", f"server{n}"] for n in (1, 2))) as servers:
            shares = [(path, names[part::PROCESSES], 1 / PROCESSES, ready, reports) for part in range(PROCESSES)]
            workers = [context.Process(target=be_sources, args=share, daemon=True) for share in shares]
            for worker in workers:
                worker.start()
            ready.wait(600)
            time.sleep(KILL_AT_S)
            servers[0].kill()
            survivor = psutil.Process(servers[1].pid)
            survivor.cpu_percent()
            outcomes, cpu_s, sizes = zip(*(reports.get(timeout=120) for _ in workers), strict=True)
            server = f"{survivor.cpu_percent():.0f}%, {survivor.memory_info().rss / 1e6:.0f} MB"
            ready.wait()
            for worker in workers:
                worker.join()
    later = [status == "ok" for part in outcomes for at_s, status in part if at_s > KILL_AT_S + GRACE_S]
    source = f"{sum(cpu_s) / SECONDS / sources:.2%}, {sum(sizes) / PROCESSES / 1e6:.1f} MB"
    return sources, f"{sum(later) / len(later):.1%} of {len(later)}", source, server


def simulated(folder: Path, count: int) -> Row:
    """Every eighth node is a source with twice the inputs that it could answer alone."""
    lines = ['[policy]\nthreshold = 1\nadapt = "none"\nshare_inputs = true\n[emulate]\nmodel_ms = 100\nlink_mbit = 50']
    lines += [f'[nodes.n{n}]\nrole = "{"worker" if n % 8 else "source"}"' for n in range(count)]
    (path := folder / f"mesh{count}.toml").write_text("\n".join(lines))
    topology, bundle = load_topology(path)
    feed = Feed(rate=20, count=20 * 10 * len(topology.sources))
    recorder = Recorder(topology, bundle, schedule_at(None, topology, bundle, feed), None)
    simulation, started = Simulation(bundle, recorder), time.process_time()
    simulation.run()
    used_s, summary, nodes = time.process_time() - started, recorder.finish(), simulation.boards.values()
    each = count * simulation.now_ms / 1000
    messages, size = (sum(own) / each for own in zip(*((one.heard, one.heard_bytes) for one in nodes), strict=True))
    heard = f"{messages:.0f} messages, {size / 1000:.0f} KB"
    return f"{count:,}", f"{summary.ok / summary.inputs:.1%}", heard, f"{1000 * used_s / each:.1f} ms"


def measure(bench: Bench) -> None:
    with tempfile.TemporaryDirectory() as name:
        header = ("Sources", f"`ok`, from {GRACE_S} s after the kill", "A source's CPU and memory", "The last server's")
        bench.table("Real sources", header, [real(Path(name), size) for size in (16, 128)])
        header = ("Nodes", "`ok`", "What a node hears in a second", "Its CPU time in a second")
        bench.table("A simulated mesh", header, [simulated(Path(name), size) for size in (16, 128, 1000)])
