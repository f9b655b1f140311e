"""What the launcher says to the CUDA driver, heard by a library with cuda.h's signatures and structs."""

import ctypes
import shutil
import struct
import subprocess
from dataclasses import replace
from pathlib import Path

import pytest

from mxtensor import _compat
from mxtensor._backends.native import driver
from mxtensor._backends.native.arguments import LATER, TENSOR_MAP, template
from mxtensor._backends.native.driver import Boxes, Geometry
from tests.support.ahead_of_time import CARDS

SOURCE = r"""
#include <stdint.h>
#include <stdio.h>
#include <string.h>
char heard[4096];
int failure, has_context, version = 13000;
static int mode;
typedef struct { int id; char padding[4]; union { char room[64]; unsigned numbers[3]; void* pointer; }; } Attribute;
typedef struct { unsigned grid[3], block[3], shared; void* stream; Attribute* attributes; unsigned count; } Configuration;
#define SAY(...) sprintf(heard + strlen(heard), __VA_ARGS__)
int cuDriverGetVersion(int* result) { *result = version; return 0; }
int cuDeviceGet(int* device, int index) { *device = index; return 0; }
int cuDevicePrimaryCtxRetain(void** context, int device) { *context = (void*)(0xC00000000L + device); return 0; }
int cuCtxPushCurrent_v2(void* context) { ++has_context; SAY("push %p;", context); return 0; }
int cuCtxPopCurrent_v2(void** context) { --has_context; SAY("pop;"); return 0; }
int cuThreadExchangeStreamCaptureMode(int* next) { int old = mode; mode = *next; *next = old; SAY("mode %d;", mode); return 0; }
int cuGetErrorName(int status, const char** name) { *name = "CUDA_ERROR_PLANTED"; return 0; }
int cuModuleLoadData(void** module, const char* image) { *module = (void*)0xA00000000; SAY("load %s;", image + 1); return 0; }
int cuModuleGetFunction(void** function, void* module, const char* name) {
  *function = (void*)0xF00000000;
  SAY("get %p %s;", module, name);
  return 0;
}
int cuFuncGetAttribute(int* value, int attribute, void* function) { *value = attribute == 1 ? 1024 : -1; return 0; }
int cuFuncSetAttribute(void* function, int attribute, int value) { SAY("set %d=%d;", attribute, value); return 0; }
int cuLaunchKernelEx(const Configuration* c, void* function, void** parameters, void** extra) {
  if (!has_context) return 201;
  SAY("launch %p %u,%u,%u %u,%u,%u %u %p %s %d", function, c->grid[0], c->grid[1], c->grid[2], c->block[0], c->block[1],
      c->block[2], c->shared, c->stream, (char*)parameters[0] + 1, extra != 0);
  for (unsigned i = 0; i < c->count; ++i) SAY(" %d=%u", c->attributes[i].id, c->attributes[i].numbers[0]);
  SAY(";");
  return failure;
}
int cuTensorMapEncodeTiled(char* map, int type, unsigned rank, void* address, const uint64_t* sizes, const uint64_t* strides,
                           const unsigned* box, const unsigned* steps, int interleave, int swizzle, int promotion, int fill) {
  sprintf(map, "%d %p %lu,%lu,%lu %lu,%lu %u,%u,%u %d", (int)((uintptr_t)map % 64), address, sizes[0], sizes[1], sizes[2],
          strides[0], strides[1], box[0], box[1], box[2], swizzle);
  return 0;
}
"""  # noqa: E501
LAUNCH = "launch 0xf00000000 70000,3,1 256,1,1 4096 0x500000001 struct 0"


@pytest.fixture
def library(tmp_path, monkeypatch):
    if shutil.which("cc") is None:
        pytest.skip("needs a C compiler")
    path = tmp_path / "driver.so"
    subprocess.run(["cc", "-shared", "-fPIC", "-x", "c", "-", "-o", path], input=SOURCE.encode(), check=True)
    library = ctypes.CDLL(str(path))
    monkeypatch.setattr(driver, "load", lambda: driver.Driver(library, is_hip=False))
    monkeypatch.setattr(_compat, "current_stream", lambda index: 0x500000000 + index)
    monkeypatch.setattr(_compat, "current_device", lambda: 1)
    return library


def heard(library):
    text = (ctypes.c_char * 4096).in_dll(library, "heard")
    calls, text.value = text.value.decode().split(";")[:-1], b""
    return calls


def launch(library, arch="sm_80", cluster=1, **state):
    """What the driver hears of one launch on device 1, after its variables are set."""
    for name, value in state.items():
        ctypes.c_int.in_dll(library, name).value = value
    function = driver.CudaFunction(b"\0image", "mx_decode", replace(CARDS[arch], index=1))
    heard(library)
    function(Geometry((70000, 3), 256, 4096, cluster), b"\0struct")
    return heard(library)


def test_a_kernel_is_loaded_in_its_devices_context_and_may_take_all_shared_memory(library):
    driver.CudaFunction(b"\0image", "mx_decode", replace(CARDS["sm_90"], index=1))
    loading = ["load image", "get 0xa00000000 mx_decode", f"set 8={226 * 1024}"]
    assert heard(library) == ["mode 2", "push 0xc00000001", *loading, "pop", "mode 0"]


def test_a_launch_on_the_current_device_is_one_call(library):
    assert launch(library, has_context=1) == [LAUNCH]


def test_a_thread_without_a_context_borrows_the_devices(library):
    assert launch(library, has_context=0) == ["push 0xc00000001", LAUNCH, "pop"]


def test_a_launch_on_another_device_borrows_its_context(library, monkeypatch):
    monkeypatch.setattr(_compat, "current_device", lambda: 0)
    assert launch(library, has_context=1) == ["push 0xc00000001", LAUNCH, "pop"]


def test_a_refused_launch_is_named_and_restores_the_context(library):
    with pytest.raises(RuntimeError, match="cuLaunchKernelEx failed with CUDA_ERROR_PLANTED"):
        launch(library, failure=1)
    assert heard(library)[-1] == "pop"


def test_kernels_start_early_from_sm_90_unless_the_driver_is_old_or_processors_are_reserved(library, monkeypatch):
    assert launch(library, "sm_90", cluster=2, has_context=1) == [f"{LAUNCH} 4=2 6=1"]
    assert launch(library, "sm_90", version=12020) == [LAUNCH]
    monkeypatch.setattr(_compat, "reserved_processors", lambda: 8)
    assert launch(library, "sm_90", version=13000) == [LAUNCH]


def test_a_tensor_map_is_written_to_aligned_memory(library):
    encoded = driver.tensor_map.__wrapped__(0x700000000, Boxes((1440, 7, 3), (2**33, 2**36), (64, 128)), 0)
    assert len(encoded) == 128
    assert encoded.rstrip(b"\0").decode() == f"0 0x700000000 1440,7,3 {2**33},{2**36} 64,128,1 2"


def test_our_numbers_and_structs_are_those_of_cuda_h():
    header = Path(pytest.importorskip("triton").__file__).parent / "backends" / "nvidia" / "include" / "cuda.h"
    if shutil.which("cc") is None or not header.exists():
        pytest.skip("needs a C compiler, and the cuda.h that comes with Triton")
    numbers = {
        "CU_STREAM_CAPTURE_MODE_RELAXED": driver.RELAXED_CAPTURE,
        "CUDA_ERROR_INVALID_CONTEXT": driver.NO_CONTEXT,
        "CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES": driver.STATIC_SHARED_MEMORY,
        "CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES": driver.MOST_DYNAMIC_SHARED_MEMORY,
        "CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION": driver.CLUSTER_SIZE,
        "CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION": driver.EARLY_START,
        "CU_TENSOR_MAP_L2_PROMOTION_L2_256B": driver.FETCH_256_BYTES,
        **{f"CU_TENSOR_MAP_SWIZZLE_{width}B": code for width, code in driver.SWIZZLES.items()},
        "CU_TENSOR_MAP_DATA_TYPE_UINT8 | CU_TENSOR_MAP_INTERLEAVE_NONE | CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE": 0,
        "sizeof(CUtensorMap)": driver.TENSOR_MAP_BYTES,
        "sizeof(CUlaunchAttribute)": driver.ATTRIBUTE.size,
        "sizeof(CUlaunchConfig)": driver.CONFIGURATION.size,
    }
    checks = "".join(f'_Static_assert(({name}) == {value}, "{name}");' for name, value in numbers.items())
    subprocess.run(["cc", "-fsyntax-only", "-include", header, "-x", "c", "-"], input=checks.encode(), check=True)


def test_a_template_packs_what_struct_would():
    assert template(1, LATER, 0.5, True, LATER)(2**40, 0) == struct.pack("qqdqq", 1, 2**40, 0.5, 1, 0)
    assert template(TENSOR_MAP, 3)(b"map") == struct.pack("128sq56x", b"map", 3)
