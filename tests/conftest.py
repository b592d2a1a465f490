import os
import shutil
import tempfile

import pytest

from tests.hub_stand_in import Hub

# Set before any Hugging Face library is imported, and inherited by child processes: no test can reach the real Hub.
HUB = Hub()
HOME = tempfile.mkdtemp(prefix="hf_distill_tests_")
os.environ.update(
    HF_ENDPOINT=HUB.url,
    HF_HOME=HOME,
    HF_TOKEN="hf_from_the_environment",
    HF_HUB_DISABLE_XET="1",
    HF_HUB_DISABLE_TELEMETRY="1",
    HF_UPDATE_DOWNLOAD_COUNTS="0",
    DISABLE_SAFETENSORS_CONVERSION="1",
    NO_PROXY="127.0.0.1",
    OMP_NUM_THREADS="1",
    TOKENIZERS_PARALLELISM="false",
)
# A timeout that is set for a slow mirror can be too large for a socket to the stand-in.
for name in ("HF_HUB_CACHE", "HF_HUB_OFFLINE", "HF_DATASETS_CACHE", "HF_HUB_ETAG_TIMEOUT"):
    os.environ.pop(name, None)


def pytest_unconfigure():
    shutil.rmtree(HOME, ignore_errors=True)


@pytest.fixture(autouse=True)
def _isolated(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    yield
    os.environ.pop("ACCELERATE_MIXED_PRECISION", None)  # transformers 4 leaves a run's precision there


@pytest.fixture
def hub():
    HUB.repositories.clear()
    HUB.refused_paths = None
    return HUB


@pytest.fixture(scope="session")
def trained_teacher(tmp_path_factory):
    """A folder with a tiny BERT that has learnt the task of `tiny.reviews`."""
    from tests import tiny

    return tiny.save(tiny.learn(tiny.model(layers=4, spread=0.05)), tmp_path_factory.mktemp("teacher"))


@pytest.fixture(scope="session")
def exported(tmp_path_factory, trained_teacher):
    from hf_distill import export_onnx

    folder = tmp_path_factory.mktemp("exported") / "model"
    shutil.copytree(trained_teacher, folder)
    return export_onnx(folder)
