"""Runs a sound graph on threads. They sleep until a neighbour gives one of their actors tokens or room."""

import contextlib
import math
import re
import threading
import time
import traceback
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from edgenet.dataflow.behaviours import Instance
from edgenet.dataflow.fifo import Fifo
from edgenet.dataflow.firing import Firing, Running
from edgenet.dataflow.wiring import Channel, Wiring
from edgenet.errors import OUT_OF_THREADS, EdgenetError, is_out_of_threads

SIGNAL_S = 0.1

OnOutput = Callable[[str, int, Any], None]


class ActorError(EdgenetError):
    """An actor failed. `actor` is its name, and `__cause__` is what it raised."""

    def __init__(self, actor: str, when: str, error: BaseException) -> None:
        stack = traceback.extract_tb(error.__traceback__)
        frames = [one for one in stack if not re.search(r"edgenet/(dataflow|wire)/|importlib", one.filename)]
        is_worded = isinstance(error, EdgenetError) or (isinstance(error, ValueError) and not frames)
        place = f" ({frames[0].filename}, line {frames[0].lineno})" if frames and not is_worded else ""
        text = str(error) if is_worded else f"{type(error).__name__}: {error}"
        super().__init__(f"The actor {actor} failed {when}: {text.rstrip('.')}{place}.")
        self.actor = actor


@contextlib.contextmanager
def _blaming(actor: str, when: str) -> Iterator[None]:
    try:
        yield
    except (Exception, SystemExit) as error:
        raise ActorError(actor, when, error) from error


class GraphRuntime:
    def __init__(self, wiring: Wiring, on_output: OnOutput, count: int | None = None) -> None:
        """`on_output` gets what an actor with no outputs returns, and its firing's number, under the runtime's lock."""
        self._wiring, self._on_output = wiring, on_output
        self._limit = math.inf if count is None else count
        self.fifos = {channel: Fifo(channel) for channel in wiring.channels}
        controls: dict[str, list[Channel]] = defaultdict(list)
        for channel in wiring.controls:
            controls[channel.source.actor].append(channel)
            controls[channel.sink.actor].append(channel)
        self.actors = {name: Running(name, wiring, self.fifos, controls[name]) for name in wiring.graph.actors}
        self._instances: dict[str, Instance] = {}
        self.lock = threading.Lock()
        self._groups: dict[object, tuple[threading.Condition, dict[Running, None]]] = {}
        self._group_of: dict[Running, object] = {}
        for name, actor in self.actors.items():
            group = self._group_of[actor] = actor.keys.group or (name,)
            self._groups.setdefault(group, (threading.Condition(self.lock), {}))
        # The actors that are waiting for a thread, and the firings under way. At 0 nothing can ever fire again.
        self._open = 0
        self._over = threading.Event()
        self._failure: BaseException | None = None

    def run(self, on_ready: Callable[[], None] = lambda: None, on_interrupt: Callable[[], None] = lambda: None) -> None:
        """Until nothing can fire. Ctrl-C is raised once the iterations under way end; a second does not wait."""
        with contextlib.ExitStack() as stack:
            for name, actor in self.actors.items():
                with _blaming(name, "to initialise"):
                    self._instances[name] = self._wiring.graph.actors[name].behaviour.initialise(actor.setting)
                stack.push(partial(self._finish, name))
            self._keep_on_devices()
            on_ready()
            threads: list[threading.Thread] = []
            try:
                self._start(threads)
                self._wait()
            except KeyboardInterrupt:
                self.stop()
                on_interrupt()
                self._wait()
                raise
            finally:
                with self.lock:
                    self._end()
                on_interrupt()
                # An actor that is stuck, as on a camera that has gone, must not hold up the report of an error.
                give_up = time.monotonic() + 5
                for thread in threads:
                    thread.join(max(0.0, give_up - time.monotonic()))
            if self._failure:
                raise self._failure

    def _wait(self) -> None:
        """In short waits: the system may give a signal to any thread, and that does not wake this one."""
        while not self._over.wait(SIGNAL_S):
            pass

    def stop(self) -> None:
        """No further iteration starts, and every actor catches up with the one that is furthest on."""
        with self.lock:
            ready = {actor for _, waiting in self._groups.values() for actor in waiting}
            self._limit = max(actor.started + (actor in ready) for actor in self.actors.values())

    def _finish(self, name: str, _kind: object, earlier: BaseException | None, _traceback: object) -> None:
        try:
            with _blaming(name, "to finish"):
                self._instances[name].finish()
        except ActorError:
            if not isinstance(earlier, Exception):  # The first error is the one that explains the rest.
                raise

    def _keep_on_devices(self) -> None:
        for name, instance in self._instances.items():
            leaves: dict[str, bool] = defaultdict(bool)
            for channel in self._wiring.outputs[name] if instance.device else []:
                ports = ((name, channel.source.name), (channel.sink.actor, channel.sink.name))
                is_alike = len({port in self.actors[actor].setting.batched for actor, port in ports}) == 1
                stays = self._instances[channel.sink.actor].device == instance.device and is_alike and not channel.delay
                leaves[channel.source.name] |= not stays
            instance.resident = {port for port, must_leave in leaves.items() if not must_leave}

    def _start(self, threads: list[threading.Thread]) -> None:
        """Nothing fires until every thread stands, so that an early Ctrl-C finds all or none of them at work."""
        widths = {self._group_of[actor]: (actor.name, actor.keys.parallel) for actor in self.actors.values()}
        with self.lock:
            try:
                for group, (name, width) in widths.items():
                    for _ in range(width):
                        thread = threading.Thread(target=self._work, args=(group,), name=name, daemon=True)
                        thread.start()
                        threads.append(thread)
                for actor in self.actors.values():
                    self._offer(actor)
            except RuntimeError as error:
                if not is_out_of_threads(error):
                    raise
                needed = sum(width for _, width in widths.values())
                text = f"The graph needs {needed:,} threads, and got {len(threads):,}."
                raise EdgenetError(f"{text} Put actors in a `group`, or lower `parallel`. {OUT_OF_THREADS}") from None
            finally:
                if not self._open:
                    self._end()

    def _offer(self, actor: Running) -> None:
        """An actor that is ready stays so until it fires: only it reads its inputs and writes its outputs."""
        wake, ready = self._groups[self._group_of[actor]]
        if actor not in ready and actor.started < self._limit and actor.is_ready():
            ready[actor] = None
            self._open += 1
            wake.notify()

    def _end(self) -> None:
        self._over.set()
        for wake, _ in self._groups.values():
            wake.notify_all()

    def _work(self, group: object) -> None:
        wake, ready = self._groups[group]
        try:
            while True:
                with self.lock:
                    while not ready and not self._over.is_set():
                        wake.wait()
                    if self._over.is_set():
                        return
                    actor = next(iter(ready))
                    del ready[actor]
                    firings = [actor.begin()]
                    # Only those that are ready now: waiting for more could close a cycle.
                    while len(firings) < actor.keys.batch and actor.started < self._limit and actor.is_ready():
                        firings.append(actor.begin())
                    for fifo in actor.reads:
                        self._offer(self.actors[fifo.channel.source.actor])
                    self._offer(actor)
                self._fire(actor, firings)
        except BaseException as error:
            with self.lock:
                self._failure = self._failure or error
                self._end()

    def perform(self, actor: Running, instance: Instance, firings: list[Firing]) -> None:
        """A subclass can watch each firing here."""
        actor.fire(instance, firings)

    def _fire(self, actor: Running, firings: list[Firing]) -> None:
        started = time.perf_counter()
        try:
            self.perform(actor, self._instances[actor.name], firings)
        except (Exception, SystemExit) as error:
            if actor.setting.inputs or not isinstance(error, StopIteration):
                raise ActorError(actor.name, f"in firing {firings[0].number}", error) from error
        elapsed = time.perf_counter() - started
        with self.lock:
            actor.busy_s += elapsed
            if firings[0].batches is None:
                actor.is_exhausted = True
            else:
                for handed in [one for firing in firings for one in actor.end(firing)]:
                    if handed.output is not None:
                        self._on_output(actor.name, handed.number, handed.output)
                for fifo in actor.writes:
                    self._offer(self.actors[fifo.channel.sink.actor])
                self._offer(actor)
            self._open -= 1
            if not self._open:
                self._end()
