"""What `make bench` runs: python benchmarks/bench.py BUNDLE TEST_PICTURES [--only PART ...] [--out DIR]"""

import argparse
import importlib
from pathlib import Path

from harness import Bench

PARTS = (
    "one_core",
    "simulated",
    "side_by_side",
    "frames",
    "hops",
    "cores",
    "scaling",
    "outage",
    "fidelity",
    "thesis",
    "shaped",
)

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Measures the figures of docs/benchmarks.md. Keep the machine idle.")
    parser.add_argument("bundle")
    parser.add_argument("pictures", help="class folders of pictures that the bundle was not built from")
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--out", type=Path, default=Path("out/bench"))
    given = parser.parse_args()
    given.out.mkdir(parents=True, exist_ok=True)
    for part in given.only:
        report = given.out / f"{part}.md"
        report.unlink(missing_ok=True)
        bench = Bench(str(Path(given.bundle).resolve()), str(Path(given.pictures).resolve()), report)
        importlib.import_module(part).measure(bench)
