"""What the launcher says to the CUDA driver, heard by a library with cuda.h's signatures."""

import ctypes
import shutil
import subprocess

import pytest

from mxtensor._backends.native import driver

SOURCE = r"""
#include <stdio.h>
#include <string.h>
char heard[4096];
int failure;
static int mode;
#define SAY(...) sprintf(heard + strlen(heard), __VA_ARGS__)
int cuDeviceGet(int* device, int index) { *device = index; return 0; }
int cuDevicePrimaryCtxRetain(void** context, int device) { *context = (void*)(0xC00000000L + device); return 0; }
int cuCtxPushCurrent_v2(void* context) { SAY("push %p;", context); return 0; }
int cuCtxPopCurrent_v2(void** context) { SAY("pop;"); return 0; }
int cuThreadExchangeStreamCaptureMode(int* next) { int old = mode; mode = *next; *next = old; SAY("mode %d;", mode); return 0; }
int cuGetErrorName(int status, const char** name) { *name = "CUDA_ERROR_PLANTED"; return 0; }
int cuModuleLoadData(void** module, const char* image) { *module = (void*)0xA00000000; SAY("load %s;", image + 1); return 0; }
int cuModuleGetFunction(void** function, void* module, const char* name) {
  *function = (void*)0xF00000000;
  SAY("get %p %s;", module, name);
  return 0;
}
int cuLaunchKernel(void* function, unsigned gx, unsigned gy, unsigned gz, unsigned bx, unsigned by, unsigned bz,
                   unsigned shared, void* stream, void** parameters, void** extra) {
  SAY("launch %p %u,%u,%u %u,%u,%u %u %p %s %d;", function, gx, gy, gz, bx, by, bz, shared, stream,
      (char*)parameters[0] + 1, extra != 0);
  return failure;
}
"""  # noqa: E501


@pytest.fixture
def library(tmp_path, monkeypatch):
    if shutil.which("cc") is None:
        pytest.skip("needs a C compiler")
    path = tmp_path / "driver.so"
    subprocess.run(["cc", "-shared", "-fPIC", "-x", "c", "-", "-o", path], input=SOURCE.encode(), check=True)
    library = ctypes.CDLL(str(path))
    monkeypatch.setattr(driver, "load", lambda: driver.Driver(library, is_hip=False))
    monkeypatch.setattr(driver, "current_stream", lambda index: 0x500000000 + index)
    return library


def heard(library):
    return (ctypes.c_char * 4096).in_dll(library, "heard").value.decode().split(";")[:-1]


def test_a_launch_uses_its_devices_context_and_current_stream(library):
    driver.Function(b"\0image", "mx_decode", index=1)((70000, 3), 256, b"\0struct")
    loading = ["mode 2", "push 0xc00000001", "load image", "get 0xa00000000 mx_decode", "pop", "mode 0"]
    launching = ["push 0xc00000001", "launch 0xf00000000 70000,3,1 256,1,1 0 0x500000001 struct 0", "pop"]
    assert heard(library) == loading + launching


def test_a_refused_launch_is_named_and_restores_the_context(library):
    function = driver.Function(b"\0image", "mx_decode", index=0)
    ctypes.c_int.in_dll(library, "failure").value = 1
    with pytest.raises(RuntimeError, match="cuLaunchKernel failed with CUDA_ERROR_PLANTED"):
        function((1, 1), 32, b"\0struct")
    assert heard(library)[-1] == "pop"
