"""A built bundle against the network it came from, on one core: python benchmarks/bundles.py BUNDLE TEST_PICTURES"""

import sys
import time
from pathlib import Path

import timm
import torch
from msgspec.structs import replace

from edgenet.bundle.inputs import InputSet
from edgenet.bundle.manifest import PICTURE_INPUT, open_bundle
from edgenet.engine.sessions import Processor
from edgenet.engine.stages import Engine
from edgenet.wire import messages

# The eager network takes the same time for any picture, so it runs on one in so many, in turn with the bundle.
EAGER_EVERY = 20


def main(folder: str, pictures: str) -> None:
    bundle = open_bundle(folder)
    manifest, about = bundle.manifest, bundle.manifest.about
    engine, inputs = Engine(bundle, Processor(["cpu"], threads=1)), InputSet(Path(pictures), manifest.labels)
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)
    network = timm.create_model(about["backbone"].removeprefix("timm/"), pretrained=True).eval()
    right, ours_s, eager_s = 0, [], []
    for number, name in enumerate(inputs.names):
        data, started = inputs.read(name), time.perf_counter()
        _, verdict = engine.infer(engine.prepare(data), manifest.thresholds)
        ours_s.append(time.perf_counter() - started)
        right += manifest.labels[verdict.label] == inputs.truth(name)
        if number % EAGER_EVERY == 0:
            with torch.inference_mode():
                for _ in range(2):  # The first call only brings its weights back into the cache.
                    started = time.perf_counter()
                    network(torch.from_numpy(engine.prepare(data)[PICTURE_INPUT]))
            eager_s.append(time.perf_counter() - started)
    ours, eager = (len(times) / sum(times) for times in (ours_s, eager_s))
    print(f"Bundle: {ours:.1f}/s, {right / len(ours_s):.2%}")
    print(f"Eager PyTorch: {eager:.1f}/s; the float network's accuracy {about['float_accuracy']:.2%}")
    print(f"Ratio: {ours / eager:.1f}")
    passed, verdict = engine.run(0, engine.examples[0])
    header = {"origin": "cam1", "boot": "8f3a01c2", "request": 10**6, "attempt": 0, "model": bundle.model_id}
    token = messages.Token(**header, stage=1, best=verdict, path=("cam1",), remaining_ms=500.0)
    for codec in ("raw", "uint8", "bottleneck"):
        print(f"First token, {codec}: {len(messages.pack(replace(token, tensors=engine.pack(1, passed, codec)))):,} B")


if __name__ == "__main__":
    main(*sys.argv[1:])
