"""The models that streams name beside the fleet's: which nodes run them, under what policy, and whether they fit."""

import logging
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from msgspec.structs import replace

from edgenet import tomlfile
from edgenet.bundle.labels import LabelIndex
from edgenet.bundle.manifest import Bundle, Manifest, open_bundle
from edgenet.errors import InputError, suggest
from edgenet.topology.fleet import Topology
from edgenet.topology.schema import Stream, model_name

MAX_MODELS = 16

log = logging.getLogger("edgenet")


@dataclass(frozen=True)
class Fitted:
    """A bundle, and the topology as it holds for that bundle."""

    topology: Topology
    bundle: Bundle


def open_stream_models(
    topology: Topology, node: str | None = None, given: Callable[[str], Bundle | None] = lambda _: None
) -> dict[str, Fitted]:
    """Those of the node's own streams, and those that its peers may send it work for. With no node, all.

    `given` has those that are not to be opened from the file's folders, such as pushed ones.
    """
    own, found = topology.stream_models(node), {}
    helps = node and topology.policy.scheduler != "local" and topology.senders(node)
    for name in dict.fromkeys([*own, *(topology.stream_models() if helps else ())]):
        try:
            bundle = given(name) or open_bundle(name, topology.folder)
        except InputError as error:
            if name in own:
                raise
            log.warning("%s: takes no work for the model %s: %s", node, name, error)
            continue
        tomlfile.refuse(topology.title, list(fit_mistakes(topology, name, bundle.manifest)))
        fitted = _for_stream_model(topology, bundle.manifest)
        if name in own or any(map(fitted.may_leave, range(bool(fitted.picture_stages), fitted.stage_count))):
            found[name] = Fitted(fitted, bundle)
    return found


def _for_stream_model(topology: Topology, manifest: Manifest) -> Topology:
    """Without the keys that were chosen for the fleet's model. Every node holds all of this one's stages."""
    policy = replace(
        topology.policy,
        threshold=None,
        threshold_start=None,
        threshold_min=None,
        min_agreement=None,
        placement=[],
        codec=topology.policy.codec if manifest.labels else "auto",
    )
    nodes = {name: replace(keys, stages=[]) for name, keys in topology.file.nodes.items()}
    return Topology.for_model(replace(topology.file, policy=policy, nodes=nodes), topology.title, manifest)


def fit_mistakes(topology: Topology, name: str, manifest: Manifest) -> Iterator[str]:
    """Of the streams that use the model of that name. The fleet's has an empty one."""
    for node, keys in topology.file.nodes.items():
        for title, stream in keys.streams.items():
            yield from (f"nodes.{node}.streams.{title}.{text}" for text in _misfits(stream, name, manifest))


def _misfits(stream: Stream, name: str, manifest: Manifest) -> Iterator[str]:
    if not (keys := stream.event_keys):
        return
    if keys.crops and model_name(keys.crops.model) == name and (manifest.is_detector or not manifest.labels):
        yield f"events.crops.model must be a classifier, and {manifest.name} is none."
    if model_name(stream.model) != name:
        return
    if not manifest.labels:
        yield f"events needs a detector or a classifier, but {manifest.name} gives raw tensors."
        return
    if (keys.zones or keys.crops) and not manifest.is_detector:
        yield f"events.{'zones' if keys.zones else 'crops'} needs a detector, but {manifest.name} is a classifier."
    kept = [manifest.labels[at] for at in manifest.stages[-1].classes if at >= 0] or manifest.labels
    index = LabelIndex(kept)
    for key, labels in (("labels", keys.labels), ("crops.labels", keys.crops.labels if keys.crops else [])):
        for label in (label for label in labels if not index.by_name(label)):
            yield f'events.{key} has "{label}", which {manifest.name} never gives. {suggest(label, kept)}'
