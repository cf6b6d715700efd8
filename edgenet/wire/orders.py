"""An operator's lasting orders, which travel and are stored as JSON; and the messages that carry a bundle's files."""

from typing import Annotated, cast

from msgspec import Meta, Struct

from edgenet.bundle.manifest import FileName
from edgenet.wire.messages import Count, Name, unpack

# With its header, under the limit for a control message.
PIECE_BYTES = 60_000
STANDING_FILE = "standing.json"

Digest = Annotated[str, Meta(pattern=r"^[0-9a-f]{64}\Z")]


class Pushed(Struct, frozen=True, kw_only=True):
    """A bundle, by the SHA-256 of its manifest, which in turn holds that of each file."""

    digest: Digest
    model: Name
    size: Count


class Models(Struct, frozen=True, kw_only=True):
    # None leaves the model to each node's topology file.
    fleet: Pushed | None = None
    nodes: dict[Name, Pushed] = {}

    def of(self, node: str) -> Pushed | None:
        return self.nodes.get(node, self.fleet)

    @property
    def digests(self) -> set[str]:
        return {one.digest for one in (self.fleet, *self.nodes.values()) if one}


class DesiredState(Struct, frozen=True, kw_only=True):
    """All that an operator has changed. A node follows the one with the highest revision."""

    format: int = 1
    revision: Count = 0
    # As for `--set`.
    settings: tuple[str, ...] = ()
    models: Models = Models()
    # What a roll-back returns to.
    previous: Models | None = None


class Proposal(Struct, frozen=True, kw_only=True):
    """Asks each node to get ready for these orders. It is repeated; `lease_ms` after the last, a node lets go."""

    id: Name
    standing: DesiredState
    lease_ms: Annotated[float, Meta(ge=0, le=600_000)] = 5000


class Fetch(Struct, frozen=True, kw_only=True, tag="fetch"):
    # None asks for the standing orders.
    bundle: Digest | None
    file: FileName
    offset: Count


class Piece(Struct, frozen=True, kw_only=True, tag="piece"):
    of: Fetch
    # Empty past the file's end, and None from one who does not have it.
    data: bytes | None


def unpack_transfer(payload: bytes) -> Fetch | Piece:
    return unpack(payload, cast("type[Fetch | Piece]", Fetch | Piece))
