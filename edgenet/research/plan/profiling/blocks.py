"""The properties of a bundle's blocks that do not depend on the node: output size, memory and share of inputs."""

import random
import statistics
from dataclasses import dataclass
from pathlib import Path
from typing import cast

from edgenet.bundle.inputs import InputSet
from edgenet.bundle.manifest import EXAMPLE, ORIGINAL, Bundle
from edgenet.bundle.pictures import open_picture
from edgenet.errors import InputError
from edgenet.fabric.topology.fleet import Topology
from edgenet.fabric.wire.tensors import Tensors, packed_bytes
from edgenet.inline import InlineStream
from edgenet.model.engine.runtimes import Processor
from edgenet.model.engine.stages import Engine
from edgenet.release import DEMO_IMAGES
from edgenet.research.plan.profile import Block

# SAMPLE inputs are run to count exits. WEIGHED of those go through every stage, to measure the size of its token.
SAMPLE, WEIGHED = 300, 5
# The bytes of a token or an answer besides its tensors, including its topic.
HEADER_BYTES = 200


@dataclass(frozen=True)
class Sample:
    # These blocks have no times yet.
    blocks: list[Block]
    input_bytes: float
    # The width and height of the input with the median file size, if that input is a picture.
    picture: tuple[int, int] | None
    examples: list[Tensors]


def default_inputs(bundle: Bundle) -> Path | None:
    """Returns None for the demo's pictures, because their path differs from node to node."""
    return None if bundle.manifest.labels else bundle.folder / EXAMPLE


def sample(topology: Topology, bundle: Bundle, inputs: Path | None) -> Sample:
    manifest, engine = bundle.manifest, Engine(bundle, Processor(["cpu"]))
    given = InputSet(inputs or default_inputs(bundle) or DEMO_IMAGES, tensors=not manifest.labels)
    names = random.Random(0).sample(given.names, min(len(given.names), SAMPLE if manifest.labels else WEIGHED))
    if manifest.is_detector:  # A student model must be judged on consecutive frames.
        names = given.in_order[-SAMPLE:]
    stream = InlineStream(engine, topology.thresholds, given.fps)
    exits, sizes, files = [], list[list[int]](), []
    for name in names:
        try:
            result = stream.infer(data := given.read(name))
            if result.status == "error":
                raise InputError(result.detail or "")
        except InputError as error:
            raise InputError(f"{given.path}: {name}: {error}.") from None
        files.append((len(data), name))
        exits.append(bundle.stage_count - 1 if result.exit is None else result.exit)
        sizes += [_sent_bytes(engine, data, topology.codec, bool(manifest.labels))] if len(sizes) < WEIGHED else []
    blocks = [
        Block(
            name=f"stage{number}",
            output_bytes=HEADER_BYTES + round(statistics.mean(one[number] for one in sizes)),
            ms={},
            reach=round(sum(exit >= number for exit in exits) / len(exits), 4) if manifest.labels else None,
            memory_mb=round(
                ((bundle.folder / stage.file).stat().st_size + 2 * _bytes(engine.examples[number])) / 2**20, 3
            ),
            carries_input=number + 1 < bundle.stage_count
            and not {*stage.passes}.isdisjoint([*manifest.input_names, ORIGINAL]),
        )
        for number, stage in enumerate(manifest.stages)
    ]
    usual = statistics.median_low(files)[1]
    picture = None if usual.lower().endswith((".npz", ".npy")) else open_picture(given.read(usual)).size
    input_bytes = HEADER_BYTES + round(statistics.mean(size for size, _ in files))
    return Sample(blocks, input_bytes, picture and (min(8192, picture[0]), min(8192, picture[1])), engine.examples)


def _sent_bytes(engine: Engine, data: bytes, codec: str, is_classifier: bool) -> list[int]:
    *tokens, outputs = (carried for carried, _ in engine.walk(data))
    sizes = [packed_bytes(engine.pack(stage, token, codec)) for stage, token in enumerate(tokens, 1)]
    return [*sizes, 0 if is_classifier else _bytes(cast(Tensors, outputs))]


def _bytes(tensors: Tensors) -> int:
    return sum(array.nbytes for array in tensors.values())
