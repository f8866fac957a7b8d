"""Checks that this machine's NVIDIA driver can run the installed torch."""

import runpy
from importlib.util import find_spec
from pathlib import Path

_FIRST_DRIVER = {11: 450, 12: 525, 13: 580}  # by CUDA's major version; any minor version runs on these
_PCI_DEVICES = Path("/sys/bus/pci/devices")
_NVIDIA_VENDOR = "0x10de"


def driver_problem() -> str | None:
    """Return what keeps torch from using this machine's GPUs, or None."""
    import ray._private.thirdparty.pynvml as nvml

    try:
        nvml.nvmlInit()
    except nvml.NVMLError as error:
        vendors = (file.read_text().strip() for file in _PCI_DEVICES.glob("*/vendor"))
        return f"it has NVIDIA GPUs, but no working driver ({error})" if _NVIDIA_VENDOR in vendors else None
    try:
        driver = nvml.nvmlSystemGetDriverVersion()
        # Asks the CUDA library, so that NVIDIA's forward-compatibility package counts.
        newest = nvml.nvmlSystemGetCudaDriverVersion_v2() // 1000
    except nvml.NVMLError as error:
        return f"its NVIDIA driver has no working CUDA library ({error})"
    finally:
        nvml.nvmlShutdown()
    torch, cuda = _torch_build()
    if cuda is None:
        return f"its torch {torch} is built without CUDA"
    major = int(cuda.partition(".")[0])
    if newest >= major:
        return None
    needed = f"driver {_FIRST_DRIVER[major]} or later" if major in _FIRST_DRIVER else "a newer driver"
    return f"it has NVIDIA driver {driver}, and torch {torch} (CUDA {cuda}) needs {needed}"


def _torch_build() -> tuple[str, str | None]:
    """Return torch's version and its CUDA's, without the seconds that importing torch takes."""
    package = find_spec("torch")
    assert package is not None and package.origin is not None
    build = runpy.run_path(str(Path(package.origin).with_name("version.py")))
    return build["__version__"], build["cuda"]
