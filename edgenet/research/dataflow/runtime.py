"""Runs a sound graph on threads. A thread sleeps until one of its actors gets tokens or output room."""

import contextlib
import re
import threading
import time
import traceback
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from edgenet.errors import OUT_OF_THREADS, EdgenetError, is_out_of_threads
from edgenet.research.dataflow.behaviours import Instance
from edgenet.research.dataflow.firing import Firing, Running
from edgenet.research.dataflow.schedule import Schedule
from edgenet.research.dataflow.wiring import Wiring

SIGNAL_S = 0.1
# An actor's error names the first line of the traceback that lies outside these files.
_OWN_FILES = re.compile(r"edgenet/(research/dataflow|fabric/wire)/|importlib")

OnOutput = Callable[[str, int, Any], None]


class ActorError(EdgenetError):
    """An actor failed. `actor` is its name, and `__cause__` is what it raised."""

    def __init__(self, actor: str, when: str, error: BaseException) -> None:
        stack = traceback.extract_tb(error.__traceback__)
        frames = [one for one in stack if not _OWN_FILES.search(one.filename)]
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
    def __init__(
        self,
        wiring: Wiring,
        on_output: OnOutput,
        count: int | None = None,
        device_of: Callable[[int], str | None] = lambda _: None,
    ) -> None:
        """`on_output` gets the name, firing number and return value of each actor that has no outputs.

        `device_of` returns the device whose token an iteration works on. Both are called under the runtime's lock.
        """
        self._wiring, self._on_output, self._device_of = wiring, on_output, device_of
        self._schedule = Schedule(wiring, count, self._wake, lambda actor: actor.keys.group or (actor.name,))
        self.actors = self._schedule.actors
        # Each actor's first instance. An actor with `per_device` also has one instance for each device.
        self._instances: dict[str, Instance] = {}
        self._by_device: dict[str, dict[str | None, Instance]] = defaultdict(dict)
        self.lock = threading.Lock()
        self._wakes = {group: threading.Condition(self.lock) for group in self._schedule.ready}
        # The number of actors waiting for a thread, plus the running firings. At 0, nothing can ever fire again.
        self._open = 0
        self._over = threading.Event()
        self._failure: BaseException | None = None

    def run(self, on_ready: Callable[[], None] = lambda: None, on_interrupt: Callable[[], None] = lambda: None) -> None:
        """Runs until nothing can fire. A first Ctrl-C waits for the running iterations; a second does not."""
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
                # A stuck actor, such as one that reads a lost camera, must not delay the report of an error.
                give_up = time.monotonic() + 5
                for thread in threads:
                    thread.join(max(0.0, give_up - time.monotonic()))
            if self._failure:
                raise self._failure

    def _wait(self) -> None:
        """Waits in short steps, because a signal that the system delivers to another thread does not wake this one."""
        while not self._over.wait(SIGNAL_S):
            pass

    def stop(self) -> None:
        """Starts no further iteration, and lets every actor catch up with the actor that is furthest ahead."""
        with self.lock:
            self._schedule.stop()
        for instance in list(self._instances.values()):
            instance.interrupt()

    def _finish(self, name: str, _kind: object, earlier: BaseException | None, _traceback: object) -> None:
        try:
            with _blaming(name, "to finish"), contextlib.ExitStack() as each:
                for instance in list(self._by_device[name].values()) or [self._instances[name]]:
                    each.callback(instance.finish)
        except ActorError:
            if not isinstance(earlier, Exception):  # The first error is the one that explains the rest.
                raise

    def _instance(self, actor: Running, firing: Firing) -> Instance:
        """Returns the instance for this firing. With `per_device`, the first device gets the initial instance."""
        written, first = self._wiring.graph.actors[actor.name], self._instances[actor.name]
        if not written.per_device:
            return first
        with self.lock:
            device, own = self._device_of(firing.number), self._by_device[actor.name]
        if device not in own:
            own[device] = written.behaviour.initialise(actor.setting) if own else first
        return own[device]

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
        """Nothing fires until all threads have started, so an early Ctrl-C finds all or none of them at work."""
        widths = {self._schedule.group_of[actor]: (actor.name, actor.keys.parallel) for actor in self.actors.values()}
        with self.lock:
            try:
                for group, (name, width) in widths.items():
                    for _ in range(width):
                        thread = threading.Thread(target=self._work, args=(group,), name=name, daemon=True)
                        thread.start()
                        threads.append(thread)
                self._schedule.offer_all()
            except RuntimeError as error:
                if not is_out_of_threads(error):
                    raise
                needed = sum(width for _, width in widths.values())
                text = f"The graph needs {needed:,} threads, and got {len(threads):,}."
                raise EdgenetError(f"{text} Put actors in a `group`, or lower `parallel`. {OUT_OF_THREADS}") from None
            finally:
                if not self._open:
                    self._end()

    def _wake(self, group: object) -> None:
        self._open += 1
        self._wakes[group].notify()

    def _end(self) -> None:
        self._over.set()
        for wake in self._wakes.values():
            wake.notify_all()

    def _work(self, group: object) -> None:
        try:
            while True:
                with self.lock:
                    while not self._schedule.ready[group] and not self._over.is_set():
                        self._wakes[group].wait()
                    if self._over.is_set():
                        return
                    actor, firings = self._schedule.take(group)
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
            self.perform(actor, self._instance(actor, firings[0]), firings)
        except (Exception, SystemExit) as error:
            if actor.setting.inputs or not isinstance(error, StopIteration):
                raise ActorError(actor.name, f"in firing {firings[0].number}", error) from error
        elapsed = time.perf_counter() - started
        with self.lock:
            actor.busy_s += elapsed
            for giver, firing in self._schedule.finish(actor, firings):
                self._on_output(giver.name, firing.number, firing.output)
            self._open -= 1
            if not self._open:
                self._end()
