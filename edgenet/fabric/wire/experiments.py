"""The body of an order from `edgenet replay`: settings that hold for one run, and perhaps its feed."""

from typing import Annotated

from msgspec import Meta, Struct

from edgenet.fabric.wire.messages import Count, Name


class Feed(Struct, frozen=True, kw_only=True):
    inputs: str | None = None
    rate: float | None = None
    arrivals: str = "poisson"
    trace: str | None = None
    count: Count | None = None
    seed: int = 0
    # The path of the ground truth, if it is not stored with the inputs. Only the program that scores the run reads it.
    annotations: str | None = None


class OwnFeed(Struct, frozen=True, kw_only=True):
    """A feed that sources read from their own disks."""

    # The same feed with alternative paths. A source uses the first feed whose paths it has.
    spellings: Annotated[list[Feed], Meta(min_length=1, max_length=4)]
    # The source that plays the feed, or None for all sources.
    node: Name | None = None
    # A hash of the pictures' names and the number of inputs. It shows that the operator scores the same feed.
    digest: Name


class Experiment(Struct, frozen=True, kw_only=True, tag="experiment"):
    settings: list[str] = []
    feed: OwnFeed | None = None
    # The operator sets this once every node has taken the settings. The sources then start the feed.
    is_playing: bool = False
