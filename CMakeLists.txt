cmake_minimum_required(VERSION 3.18)
project(mxtensor LANGUAGES NONE)

# GPU kernels ship as source, and are compiled for the user's card at first use.
if(SKBUILD)
  install(DIRECTORY kernels/gpu/ DESTINATION mxtensor/_backends/native/sources)
endif()

include(CheckLanguage)
check_language(CXX)
if(CMAKE_CXX_COMPILER)
  enable_language(CXX)
endif()
if(NOT CMAKE_CXX_COMPILER_ID MATCHES "GNU|Clang" OR WIN32)
  message(WARNING "The CPU core needs GCC or Clang on Linux or macOS. Installing without it.")
  return()
endif()

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()
set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
# Quantized bytes must not depend on which multiplies and adds a compiler chooses to fuse.
add_compile_options(-Wall -Wextra -ffp-contract=off -fno-strict-aliasing)

add_library(core MODULE kernels/cpu/api.cpp kernels/cpu/runtime.cpp)
set_target_properties(core PROPERTIES OUTPUT_NAME mxtensor_core PREFIX lib SUFFIX .so)

function(add_instruction_set name)
  string(TOUPPER ${name} upper)
  add_library(${name} OBJECT kernels/cpu/kernels.cpp)
  target_compile_definitions(${name} PRIVATE MX_ISA=${name} MX_ISA_${name})
  target_compile_options(${name} PRIVATE ${ARGN})
  target_compile_definitions(core PRIVATE MX_HAS_${upper})
  target_link_libraries(core PRIVATE ${name})
endfunction()

add_instruction_set(portable)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  add_instruction_set(avx2 -march=haswell)
  add_instruction_set(avx512 -march=haswell -mavx512vnni -mavx512vl -mavx512bw -mavx512dq)
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
  add_instruction_set(neon -march=armv8.2-a+dotprod)
endif()

install(TARGETS core DESTINATION mxtensor/_backends/cpu)
