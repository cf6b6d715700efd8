"""The three kinds of durable message. Each has its own queue and file, so that no kind displaces or delays another."""

from dataclasses import dataclass


@dataclass(frozen=True, eq=False)
class Lane:
    # The spool's file name, in the node's state folder.
    file: str
    # After an outage, the lane waits this long before it sends, because subscribers come back later than the node.
    hold_ms: float = 0.0
    # The least time between two late messages.
    late_gap_ms: float = 0.0
    # A message is written to the disk once the brokers have acknowledged nothing for this long.
    patience_ms: float = 50.0
    # The free space that this lane leaves on the disk for the others.
    reserve_bytes: int = 0


# Events and their snapshots. Home Assistant tries to reconnect every 10 s, and tells two events apart by their times.
EVENTS = Lane("spool-events.sqlite", hold_ms=15_000.0, late_gap_ms=50.0)
# The results of folders, topics, offers and programs. edgenet's own commands try to reconnect every second.
ANSWERS = Lane("spool.sqlite", hold_ms=2500.0)
# The results of live streams. They never stop, so the long patience keeps a slow link from wearing out the disk.
LIVE = Lane("spool-live.sqlite", patience_ms=1000.0, reserve_bytes=64 << 20)

LANES = (EVENTS, ANSWERS, LIVE)
# A part of every snapshot's topic. When the events' lane is full, snapshots are dropped first.
SNAPSHOT_LEVEL = "/snapshots/"
