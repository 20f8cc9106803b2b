import os
import shutil
import socket
import tempfile
from contextlib import contextmanager
from pathlib import Path

# The libraries read these when they are imported.
CACHE = tempfile.mkdtemp(prefix="ddpm_hf-tests-")
os.environ |= {"HF_DATASETS_CACHE": CACHE, "HF_UPDATE_DOWNLOAD_COUNTS": "0", "HF_HUB_DISABLE_TELEMETRY": "1"}
# Only the CPU rounds the same way every time, so a test gets a GPU only by asking for a device.
os.environ["ACCELERATE_USE_CPU"] = "true"
if "PYTEST_XDIST_WORKER" in os.environ:
    # Threads that wait for a core spin, which makes parallel workers ten times as slow.
    os.environ |= {"OMP_NUM_THREADS": "1", "OMP_WAIT_POLICY": "PASSIVE"}

import datasets  # noqa: E402
import numpy as np  # noqa: E402
import pytest  # noqa: E402
import torch  # noqa: E402
from helpers import TRAIN, random_images, small_pipeline, write_images  # noqa: E402
from huggingface_hub import constants, hf_api  # noqa: E402
from hypothesis import settings  # noqa: E402
from loopback_hub import TOKEN, Hub  # noqa: E402
from pretend_device import PretendDevice  # noqa: E402
from transformers import Dinov2Config, Dinov2Model  # noqa: E402

from ddpm_hf import DDPMPaperPipeline  # noqa: E402
from ddpm_hf.cli import main  # noqa: E402

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")


def pytest_unconfigure():
    shutil.rmtree(CACHE, ignore_errors=True)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.accelerator.is_available():
        pytest.skip("there is no GPU")


@pytest.fixture(params=["cpu", pytest.param("gpu", marks=pytest.mark.gpu)])
def device(request, monkeypatch):
    if request.param == "cpu":
        return torch.device("cpu")
    monkeypatch.delenv("ACCELERATE_USE_CPU")
    return torch.accelerator.current_accelerator()


@pytest.fixture
def pretend(monkeypatch):
    """`with pretend("mps"):` runs its block on a machine that seems to have such a GPU."""

    @contextmanager
    def machine(*arguments, **options):
        with monkeypatch.context() as patch, PretendDevice(*arguments, **options).install(patch) as gpu:
            # A CPU may only emulate the device's bf16 or fp16, so a run's scores and checks get few images.
            patch.setattr("ddpm_hf.training.monitor.LOSS_IMAGES", 16)
            patch.setattr("ddpm_hf.training.monitor.BOUND_IMAGES", 4)
            patch.setattr("ddpm_hf.training.previews.PREVIEW_STEPS", 3)
            patch.setattr("ddpm_hf.hub.samples.count_compared", lambda shape: 4)
            yield gpu

    return machine


@pytest.fixture(params=["pretend cuda", "pretend mps", pytest.param("real", marks=pytest.mark.gpu)])
def gpu(request, pretend, monkeypatch):
    """The whole test runs on a machine with a GPU. The value is the pretend device, or None for a real one."""
    if request.param == "real":
        monkeypatch.delenv("ACCELERATE_USE_CPU")
        yield None
    else:
        with pretend(request.param.split()[1]) as machine:
            yield machine


@pytest.fixture(autouse=True)
def fresh():
    torch.manual_seed(0)


@pytest.fixture
def pipe():
    return small_pipeline()


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    """The folder of a saved pipeline. Copy it before changing it."""
    folder = tmp_path_factory.mktemp("model")
    small_pipeline().save_pretrained(folder)
    return folder


@pytest.fixture(scope="session")
def dataset(tmp_path_factory):
    """120 random 8×8 colour images in two classes."""
    path = tmp_path_factory.mktemp("data") / "images.npz"
    np.savez(path, images=random_images(120), labels=np.array(["cat", "dog"] * 60))
    return path


@pytest.fixture
def run(cli, tmp_path):
    """A folder that was trained for a moment on the 120 images in the folder `data` beside it."""
    write_images(tmp_path / "data", [f"{i:03d}.png" for i in range(120)])
    cli(*TRAIN, "--dataset", tmp_path / "data", "--output-dir", tmp_path / "run")
    return tmp_path / "run"


@pytest.fixture(scope="session")
def real_data():
    if "DDPM_HF_TEST_DATA" not in os.environ:
        pytest.skip("DDPM_HF_TEST_DATA does not name a folder of real data")
    return Path(os.environ["DDPM_HF_TEST_DATA"])


@pytest.fixture(scope="session")
def google():
    pipe = DDPMPaperPipeline.from_pretrained("google/ddpm-cifar10-32")
    pipe.set_progress_bar_config(disable=True)
    return pipe


@pytest.fixture
def cli(capsys):
    """Run a command in this process, and return what it printed."""

    def run(*arguments):
        capsys.readouterr()
        main([str(argument) for argument in arguments])
        return capsys.readouterr().out

    return run


@pytest.fixture
def cli_error(cli, capsys):
    """Run a command that must fail with a short message, and return that."""

    def run(*arguments):
        with pytest.raises(SystemExit) as stop:
            cli(*arguments)
        assert stop.value.code
        message = capsys.readouterr().err.partition("ddpm-hf: error: ")[2]
        assert 1 <= len(message.splitlines()) <= 2
        return message

    return run


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """A Hub on loopback, which this process uses. `hub.env` points another process at it."""
    server = Hub()
    server.env = {
        "HF_ENDPOINT": server.url,
        "HF_TOKEN": TOKEN,
        "HF_HUB_CACHE": str(tmp_path / "hub-cache"),
        "HF_MODULES_CACHE": str(tmp_path / "modules"),
        "HF_HUB_DISABLE_XET": "1",
    }
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, server.url)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
    monkeypatch.setattr(constants, "ENDPOINT", server.url)
    monkeypatch.setattr(hf_api.api, "endpoint", server.url)  # The shared client read the constant when it was made.
    monkeypatch.setattr(constants, "HF_HUB_CACHE", server.env["HF_HUB_CACHE"])
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_XET", True)
    monkeypatch.setattr(datasets.config, "HF_ENDPOINT", server.url)
    monkeypatch.setattr(datasets.config, "USE_PARQUET_EXPORT", False)  # That asks another server.
    connect = socket.create_connection

    def on_loopback(address, *arguments, **options):
        if address[0] != "127.0.0.1":
            pytest.fail(f"A test tried to reach {address}.")
        return connect(address, *arguments, **options)

    monkeypatch.setattr(socket, "create_connection", on_loopback)
    yield server
    server.shutdown()
    server.server_close()


@pytest.fixture(scope="session")
def extractor(tmp_path_factory):
    """A DINOv2 with random weights and 16 dimensions, for tests that do not judge quality."""
    folder = tmp_path_factory.mktemp("extractor")
    torch.manual_seed(0)
    config = Dinov2Config(
        hidden_size=16, num_hidden_layers=1, num_attention_heads=1, patch_size=56, initializer_range=0.5
    )
    Dinov2Model(config).save_pretrained(folder)
    return folder
