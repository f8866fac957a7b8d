"""The check of the NVIDIA driver, against a mock of NVIDIA's management library."""

import pytest
import ray._private.thirdparty.pynvml as nvml
import torch

from sweeper.outputs.display import Display, plain_console
from sweeper.runtime.cluster import gpu_driver
from sweeper.runtime.cluster.placement import Node
from sweeper.spec.loading import load_spec
from sweeper.stages.sweep import run_sweep
from sweeper.store.folder import RunFolder
from trainables.errors import InputError


@pytest.fixture
def install(monkeypatch):
    def install(driver, newest_cuda, torch_cuda):
        monkeypatch.setattr(nvml, "nvmlInit", lambda: None)
        monkeypatch.setattr(nvml, "nvmlShutdown", lambda: None)
        monkeypatch.setattr(nvml, "nvmlSystemGetDriverVersion", lambda: driver)
        monkeypatch.setattr(nvml, "nvmlSystemGetCudaDriverVersion_v2", lambda: newest_cuda)
        monkeypatch.setattr(gpu_driver, "_torch_build", lambda: ("2.14.1", torch_cuda))

    return install


def test_the_need_is_read_from_the_installed_torch():
    assert gpu_driver._torch_build() == (torch.__version__, torch.version.cuda)


@pytest.mark.parametrize(
    ("machine", "problem"),
    [
        (("580.65", 13000, "13.0"), None),
        (("535.54", 12020, "12.8"), None),
        (
            ("570.86", 12080, "13.0"),
            "it has NVIDIA driver 570.86, and torch 2.14.1 (CUDA 13.0) needs driver 580 or later",
        ),
        (("580.65", 13000, None), "its torch 2.14.1 is built without CUDA"),
    ],
)
def test_the_driver_must_know_torchs_major_cuda_version(install, machine, problem):
    install(*machine)
    assert gpu_driver.driver_problem() == problem


def test_a_card_without_a_driver_is_not_taken_for_a_logical_gpu(tmp_path, monkeypatch):
    def fail():
        raise nvml.NVMLError(nvml.NVML_ERROR_DRIVER_NOT_LOADED)

    monkeypatch.setattr(nvml, "nvmlInit", fail)
    monkeypatch.setattr(gpu_driver, "_PCI_DEVICES", tmp_path)
    assert gpu_driver.driver_problem() is None
    (tmp_path / "0000:10:1c.0").mkdir()
    (tmp_path / "0000:10:1c.0/vendor").write_text("0x10de\n")
    assert "no working driver" in gpu_driver.driver_problem()


def test_an_old_driver_ends_a_private_run_before_any_work(install, tmp_path, monkeypatch):
    install("550.54", 12040, "13.0")
    monkeypatch.setattr("sweeper.runtime.cluster.connection._local_node", lambda: Node(8, 1))
    folder = RunFolder(tmp_path / "run")
    with pytest.raises(InputError, match=r"this machine: it has NVIDIA driver 550\.54.*580 or later"):
        run_sweep(load_spec("demo"), folder, Display(plain_console()))
    assert not folder.data.exists()
