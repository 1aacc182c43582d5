"""Parts of a GPU machine, as small C libraries that the real dynamic loader must find.

The `add_` functions fill a sandbox's folder before it boots.
"""

import os
import shutil
import subprocess

import pytest

# Like aws-ofi-nccl, it needs libfabric, and opens the CUDA runtime by its unversioned name.
PLUGIN = """
#include <dlfcn.h>
int fi_version(void);
int runtime_version(void) {
    void *runtime = dlopen("libcudart.so", RTLD_NOW);
    int version = 0;
    if (runtime && fi_version())
        ((int (*)(int *))dlsym(runtime, "cudaRuntimeGetVersion"))(&version);
    return version;
}
"""
RUNTIME = "int cudaRuntimeGetVersion(int *version) { *version = VERSION; return 0; }"
# Each process that calls it adds a byte to CALLS. The first FAILURES of them get ERROR, for good.
DRIVER = """
#include <stdio.h>
int cuInit(unsigned flags) {
    static int status = -1;
    if (status < 0) {
        FILE *calls = fopen(CALLS, "a");
        fputc('.', calls);
        status = ftell(calls) <= FAILURES ? ERROR : 0;
        fclose(calls);
    }
    return status;
}
"""


def needs_compiler():
    if not shutil.which("cc"):
        (pytest.fail if os.environ.get("CI") else pytest.skip)("there is no C compiler")


def compile_library(path, source, *flags):
    path.parent.mkdir(parents=True, exist_ok=True)
    argv = ["cc", "-shared", "-fPIC", f"-Wl,-soname,{path.name}", "-o", path, "-xc", "-", "-xnone"]
    subprocess.run([*argv, *flags], input=source, text=True, check=True)


def compile_runtime(path, version):
    compile_library(path, RUNTIME, f"-DVERSION={version}")


def compile_driver(folder, calls, failures, error=802):
    """802 is what CUDA returns on a machine with NVSwitch until Fabric Manager is up."""
    flags = f'-DCALLS="{calls}"', f"-DFAILURES={failures}", f"-DERROR={error}"
    compile_library(folder / "libcuda.so.1", DRIVER, *flags)


def add_rdma_device(folder, driver):
    (device := folder / "sys-class/infiniband/rdmap16s27/device").mkdir(parents=True)
    (folder / "sys-class/drivers" / driver).mkdir(parents=True)
    (device / "driver").symlink_to(f"../../../drivers/{driver}")


def add_efa_libraries(folder, plugin_folder="lib"):
    """Puts them where the EFA installer does, and on no search path."""
    fabric = folder / "opt/amazon/efa/lib/libfabric.so.1"
    compile_library(fabric, "int fi_version(void) { return 1; }")
    plugin = folder / "opt/amazon/ofi-nccl" / plugin_folder / "libnccl-net.so"
    compile_library(plugin, PLUGIN, fabric, "-ldl")
