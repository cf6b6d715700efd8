"""Real architectures, with random weights, cut in three and run by two agents."""

import numpy as np
import pytest

pytest.importorskip("torch")
import onnx
import timm
import torch
import torchvision

import edgenet
from edgenet.build.backbones.export import export
from edgenet.build.backbones.replica import Replica, unsupported
from edgenet.build.data.preprocessing import PictureOptions
from edgenet.build.split import PlainModel
from edgenet.model.cut.flow import Flow
from edgenet.model.engine.runtimes import Processor
from edgenet.model.engine.sessions import Session

CLASSIFIERS = {
    "resnet": lambda: torchvision.models.resnet18(num_classes=5),
    "mobilenet": lambda: timm.create_model("mobilenetv3_small_050", num_classes=5),
    "vgg": lambda: timm.create_model("vgg11", num_classes=5, mlp_ratio=1 / 64),
    "vit": lambda: timm.create_model("vit_tiny_patch16_224", img_size=64, depth=3, num_classes=5),
}


def through_a_fleet(path, image, broker, name):
    model = PlainModel(path, PictureOptions(), ["image=" + ",".join(map(str, image.shape))], None)
    folder = model.write(model.choose(3, [], False), path.with_suffix("")).folder
    settings = {"name": name, "model": folder, "brokers": str(broker), "nodes.cam1.stages": [0]}
    settings["policy.deadline_ms"] = 0
    with edgenet.Agent("server", "server1", settings=settings), edgenet.Agent("server", settings=settings) as cam:
        assert cam.wait_for_peers()
        result = cam.infer({"image": image})
    assert result.path == ("cam1", "server1", "server1")
    return result.outputs


@pytest.mark.slow
@pytest.mark.parametrize("name", CLASSIFIERS)
def test_a_classifier_gives_its_own_outputs_through_a_fleet_and_as_a_replica(tmp_path, broker, name):
    torch.manual_seed(0)
    network, images = CLASSIFIERS[name]().eval(), torch.randn(2, 3, 64, 64)
    model = export(network, {"image": images}, ["scores"])
    onnx.save(model, tmp_path / "m.onnx")
    expected = network(images).detach().numpy()
    close = {"atol": 1e-4 * np.abs(expected).max()}
    got = through_a_fleet(tmp_path / "m.onnx", images[:1].numpy(), broker, name)
    np.testing.assert_allclose(got["scores"], expected[:1], **close)
    assert unsupported(model) == []
    np.testing.assert_allclose(
        Replica(Flow(model), torch.device("cpu"))({"image": images}, ["scores"])[0], expected, **close
    )


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
def test_a_detector_with_its_box_decoding_and_suppression(tmp_path, broker):
    torch.manual_seed(0)
    detector = torchvision.models.detection.ssdlite320_mobilenet_v3_large(weights_backbone=None, num_classes=3)
    images = torch.rand(2, 3, 320, 320)
    for layer in detector.modules():  # Untrained statistics would shrink every activation to nothing.
        layer.momentum = 1.0
    detector(images, [{"boxes": torch.tensor([[1.0, 1, 99, 99]]), "labels": torch.tensor([1])}] * 2)
    names = {"input_names": ["image"], "output_names": ["boxes", "scores", "labels"]}
    torch.onnx.export(detector.eval(), (images[:1],), tmp_path / "m.onnx", opset_version=13, dynamo=False, **names)
    expected = Session(tmp_path / "m.onnx", Processor(["cpu"])).run({"image": images[1:].numpy()})
    got = through_a_fleet(tmp_path / "m.onnx", images[1:].numpy(), broker, "detector")
    assert len(np.unique(expected["scores"])) > 50
    np.testing.assert_allclose(got["scores"], expected["scores"], atol=1e-4)
    np.testing.assert_allclose(got["boxes"][:10], expected["boxes"][:10], atol=0.05)
    assert got["labels"][:10].tolist() == expected["labels"][:10].tolist()
