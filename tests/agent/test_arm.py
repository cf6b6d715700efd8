"""An ARM node beside an x86 one. ARM_PYTHON names the emulated interpreter that `make test-arm` makes."""

import os

import pytest
from programs import demo_pictures, until

import edgenet
from edgenet.bundle.manifest import open_bundle
from edgenet.model.engine.runtimes import Processor
from edgenet.model.engine.stages import Engine

pytestmark = pytest.mark.skipif("ARM_PYTHON" not in os.environ, reason="ARM_PYTHON is not set")


@pytest.mark.timeout(720)
def test_an_arm_node_and_an_x86_node_share_work_both_ways(fleet):
    policy = '[policy]\nthreshold = 1\nadapt = "none"\ndeadline_ms = 0\ncodec = "raw"\ngossip_ms = 2000\n'
    fleet.write(f'{policy}[nodes]\ncam1 = {{role = "source", stages = [0, 2]}}\nnano = {{stages = [1, 3]}}')
    program = [
        os.environ["ARM_PYTHON"],
        "-c",
        "import platform, edgenet.cli\nprint(platform.machine(), flush=True)\nedgenet.cli.main()",
    ]
    nano, engine = (
        fleet.programs.start("agent", fleet.file, "--node", "nano", program=program),
        Engine(open_bundle("demo"), Processor(["cpu"])),
    )
    with edgenet.Agent(fleet.file) as agent:
        # Emulated, and beside other tests, Python takes minutes to compile what it imports.
        until(lambda: "connected to" in nano.said() or nano.poll() is not None, patience_s=480)
        assert nano.said().startswith("aarch64"), nano.said()
        assert agent.wait_for_peers(60), nano.said()
        pictures = list(demo_pictures(10).values())
        until(lambda: agent.infer(pictures[0]).reason != "no_route")  # The edge back opens later.
        for data in pictures:
            result, (_, verdict) = agent.infer(data), engine.infer(engine.prepare(data), [1, 1, 1])
            assert result.path == ("cam1", "nano") * 2, result
            assert (result.label, result.confidence) == (
                engine.manifest.labels[verdict.label],
                pytest.approx(verdict.confidence, abs=1e-3),
            )
