cmake_minimum_required(VERSION 3.18...4.1)
project(jinfinity LANGUAGES NONE)

include(CheckLanguage)
check_language(CXX)
if(NOT CMAKE_CXX_COMPILER)
  message(WARNING "There is no C++ compiler, so the host's kernels will run in NumPy.")
  return()
endif()
enable_language(CXX)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(nanobind CONFIG REQUIRED)
find_package(Threads REQUIRED)

nanobind_add_module(_native NB_SUPPRESS_WARNINGS
  native/dispatch.cpp native/module.cpp native/operand.cpp native/parallel.cpp)
target_compile_options(_native PRIVATE -Wall -Wextra)
target_link_libraries(_native PRIVATE Threads::Threads)

# Compiles the one kernel source for an instruction set, with the flags that follow its name.
# The compiler may not fuse multiply-adds, so that every instruction set rounds an update alike.
function(add_kernels name)
  string(TOUPPER ${name} upper)
  add_library(kernels_${name} OBJECT native/kernels.cpp)
  target_compile_definitions(kernels_${name} PRIVATE JI_TARGET=${name} JI_TARGET_${upper})
  target_compile_options(kernels_${name} PRIVATE
    -O3 -ffp-contract=off -fno-math-errno -Wall -Wextra ${ARGN})
  target_compile_definitions(_native PRIVATE JI_HAS_${upper})
  target_link_libraries(_native PRIVATE kernels_${name})
endfunction()

add_kernels(baseline)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "^(x86_64|amd64|AMD64)$")
  add_kernels(avx2 -mavx2 -mf16c -mfma)
  add_kernels(avx512 -mavx512f)
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "^(aarch64|arm64)$")
  add_kernels(neon)
endif()

install(TARGETS _native LIBRARY DESTINATION jinfinity)
