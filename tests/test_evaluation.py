import json
import shutil
import sys
from importlib.machinery import ModuleSpec
from types import SimpleNamespace

import numpy as np
import pytest
import scipy.linalg
import torch
from helpers import random_images, seed
from PIL import Image
from scipy.spatial.distance import cdist
from transformers import AutoImageProcessor

from ddpm_hf import DDPMPaperPipeline, evaluate
from ddpm_hf.config.settings import DataSettings
from ddpm_hf.data import load_images, neighbours
from ddpm_hf.evaluation import metrics
from ddpm_hf.evaluation.features import Extractor
from ddpm_hf.evaluation.inception import require_inception
from ddpm_hf.storage.record import Record


@pytest.fixture
def sets(monkeypatch):
    monkeypatch.setattr(metrics, "BLOCK", 32)
    monkeypatch.setattr(neighbours, "BLOCK", 32)
    return torch.randn(90, 5), torch.randn(70, 5) @ torch.randn(5, 5) * 0.6 + 0.3


def test_frechet_distance_against_scipy(sets):
    a, b = (features.double().numpy() for features in sets)
    first, second = np.cov(a.T), np.cov(b.T)
    expected = np.sum((a.mean(0) - b.mean(0)) ** 2) + np.trace(
        first + second - 2 * scipy.linalg.sqrtm(first @ second).real
    )
    assert metrics.frechet_distance(*sets) == pytest.approx(expected)


def test_closed_forms_for_gaussians():
    a, b = torch.randn(20_000, 4), 2 * torch.randn(20_000, 4) + 1
    assert metrics.frechet_distance(a, b) == pytest.approx(4 + 4, rel=0.03)
    # In one dimension the squared MMD is 3 Δ(E x)² + 3 Δ(E x²)² + Δ(E x³)².
    mean, spread = metrics.kid(a[:, :1], a[:, 1:2] + 1)
    assert mean == pytest.approx(3 + 3 + 16, rel=0.1) and spread > 0
    assert metrics.kid(a[:, :2], a[:, 2:])[0] == pytest.approx(0, abs=0.01)


def test_mmd_against_its_definition(sets):
    a, b = (features[:12].double().numpy() for features in sets)

    def mean_kernel(x, y):
        return np.mean([(u @ v / 5 + 1) ** 3 for i, u in enumerate(x) for j, v in enumerate(y) if x is not y or i != j])

    expected = mean_kernel(a, a) + mean_kernel(b, b) - 2 * mean_kernel(a, b)
    assert metrics.squared_mmd(sets[0][:12], sets[1][:12]) == pytest.approx(expected)


def test_precision_and_recall_against_scipy(sets):
    for features, manifold in (sets, sets[::-1]):
        radii = np.sort(cdist(manifold, manifold))[:, 3]
        assert metrics.coverage(features, manifold) == pytest.approx((cdist(features, manifold) <= radii).any(1).mean())


def test_features_are_cached_by_content_and_extractor(extractor, tmp_path):
    model, calls = Extractor(str(extractor), torch.device("cpu")), []
    model.model.register_forward_hook(lambda *_: calls.append(1))

    def features(name, number):
        np.save(tmp_path / name, random_images(3, number=number))
        return model.features(load_images(DataSettings(dataset=tmp_path / name)))

    assert torch.equal(features("a.npy", 71), features("b.npy", 71)) and len(calls) == 1
    features("a.npy", 72)
    model.weights = "other"
    features("a.npy", 72)
    assert len(calls) == 3


def test_a_score_carries_its_method(cli, model, dataset, extractor, tmp_path):
    folder, drawing = shutil.copytree(model, tmp_path / "model"), ["--num-images", 20, "--steps", 2, "--seed", 4]
    options = ["--dataset", dataset, "--extractor", extractor, "--json"]
    report = json.loads(cli("evaluate", folder, *options, *drawing, "--neighbors", tmp_path / "n.png"))
    assert report["sampling"] == report["sampling"] | {"sampler": "fast", "num_inference_steps": 2, "seed": 4}
    assert (report["num_images"], report["reference"]["num_images"]) == (20, 120) and report["frechet_distance"] > 0
    assert json.loads((folder / "record.json").read_text())["weights"] == report["weights"]
    cli("sample", folder, *drawing, "--output-dir", tmp_path / "samples")
    (folder / "record.json").unlink()
    assert json.loads(cli("evaluate", tmp_path / "samples", *options)) == report
    assert json.loads((folder / "record.json").read_text())["scores"]["quality"]["kid"] == report["kid"]
    few = cli("evaluate", tmp_path / "samples", *options[:-1], "--num-images", 12)
    assert "KID" in few and "no Fréchet distance" in few


def test_one_copy_of_a_much_repeated_image_is_enough(extractor, tmp_path):
    images = random_images(60)
    np.save(tmp_path / "train.npy", np.concatenate([images[:30], images[:1].repeat(15, 0)]))
    np.save(tmp_path / "samples.npy", np.concatenate([images[30:], images[:1] ^ 1]))
    report = evaluate(tmp_path / "samples.npy", tmp_path / "train.npy", extractor=extractor).report
    assert 30 in report["near_copies"] and report["memorised"]


def test_a_score_of_replaced_weights_is_not_recorded(model, tmp_path):
    folder = shutil.copytree(model, tmp_path / "model")
    DDPMPaperPipeline.keep_findings(
        folder, Record.model_construct(weights="earlier", process="any", scores={"likelihood": {}})
    )
    assert not (folder / "record.json").exists()


def test_without_the_extra_the_error_says_what_to_install(cli_error, dataset, monkeypatch):
    monkeypatch.setitem(sys.modules, "torch_fidelity", None)
    assert ".[fid]" in cli_error("evaluate", dataset, "--dataset", dataset, "--inception")


def test_what_is_handed_to_torch_fidelity(extractor, tmp_path, monkeypatch):
    asked = {}

    def calculate_metrics(**arguments):
        asked.update(arguments)
        return {"inception_score_mean": 2.5, "inception_score_std": 0.5}

    module = SimpleNamespace(calculate_metrics=calculate_metrics, __spec__=ModuleSpec("torch_fidelity", None))
    monkeypatch.setitem(sys.modules, "torch_fidelity", module)
    np.save(tmp_path / "grey.npy", images := random_images(20, (8, 8)))
    torch.save({"code": SimpleNamespace()}, weights := tmp_path / "inception.pth")
    with pytest.raises(ValueError, match="plain weights"):
        evaluate(tmp_path / "grey.npy", tmp_path / "grey.npy", inception_weights=weights)
    torch.save({"weight": torch.zeros(1)}, weights)
    report = evaluate(
        tmp_path / "grey.npy", tmp_path / "grey.npy", extractor=extractor, inception_weights=weights
    ).report
    assert (report["inception_score"], report["fid"], asked["feature_extractor_weights_path"]) == (
        2.5,
        None,
        str(weights),
    )
    assert torch.equal(asked["input1"][3], torch.tensor(images[3]).expand(3, 8, 8))


@pytest.mark.slow
def test_features_agree_with_the_transformers_processor():
    model, images = Extractor("facebook/dinov2-small", torch.device("cpu")), random_images(2, (32, 32, 3))
    processor = AutoImageProcessor.from_pretrained(
        "facebook/dinov2-small", do_center_crop=False, size={"height": 224, "width": 224}
    )
    with torch.no_grad():
        expected = model.model(
            **processor([Image.fromarray(image) for image in images], return_tensors="pt")
        ).pooler_output
    assert (model(torch.tensor(images).permute(0, 3, 1, 2)) - expected).norm() < 0.02 * expected.norm()


@pytest.mark.slow
def test_on_real_images_new_beats_noise_and_copies_are_flagged(real_data, tmp_path):
    images = load_images(DataSettings(dataset=real_data / "cifar10"), limit=280)[:]
    np.savez(tmp_path / "data.npz", train=images[:150], test=images[150:230])
    noisy = (images[:25] + 3 * torch.randn(25, 3, 32, 32, generator=seed())).clamp(0, 255).byte()
    reports = {}
    for name, subject in {
        "new": images[230:],
        "noise": random_images(25, (32, 32, 3)),
        "copies": noisy.flip(3),
    }.items():
        np.save(tmp_path / f"{name}.npy", subject)
        reports[name] = evaluate(
            tmp_path / f"{name}.npy", tmp_path / "data.npz", extractor="facebook/dinov2-small"
        ).report
    assert (
        abs(reports["new"]["kid"]) < 0.1 * reports["noise"]["kid"]
        and reports["new"]["recall"] > reports["noise"]["recall"]
    )
    assert [report["memorised"] for report in reports.values()] == [False, False, True]
    assert reports["copies"]["near_copy_share"] == 1


def test_inception_weights_in_the_legacy_format_are_accepted_without_running_code(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "torch_fidelity", SimpleNamespace(__spec__=ModuleSpec("torch_fidelity", None)))
    path = tmp_path / "inception.pth"
    torch.save(torch.nn.BatchNorm2d(2).state_dict(), path, _use_new_zipfile_serialization=False)
    require_inception(str(path))
    torch.save({"code": SimpleNamespace()}, path, _use_new_zipfile_serialization=False)
    with pytest.raises(ValueError, match="plain weights"):
        require_inception(str(path))
