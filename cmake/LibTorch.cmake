# Imports libtorch from the PyTorch of SHARDSCOPE_TORCH_PYTHON as the target LibTorch::Cpu. The wheel's own
# TorchConfig.cmake insists on a CUDA toolkit and loads a gigabyte of CUDA libraries into every rank.
# Sets LIBTORCH_ROOT, LIBTORCH_VERSION and LIBTORCH_CUDA_VERSION (empty for a CPU-only wheel).

if(NOT SHARDSCOPE_TORCH_PYTHON)
  find_program(SHARDSCOPE_DEFAULT_PYTHON python3 REQUIRED)
  set(SHARDSCOPE_TORCH_PYTHON ${SHARDSCOPE_DEFAULT_PYTHON})
endif()

# Importing torch takes seconds; its version file says all that we need.
execute_process(
  COMMAND ${SHARDSCOPE_TORCH_PYTHON} -c [[
import importlib.util, os, runpy
root = os.path.dirname(importlib.util.find_spec("torch").origin)
version = runpy.run_path(os.path.join(root, "version.py"))
print(root, version["__version__"].split("+")[0], version["cuda"] or "none", sep=";", end="")
]]
  OUTPUT_VARIABLE found RESULT_VARIABLE status ERROR_QUIET)
if(NOT status EQUAL 0)
  message(FATAL_ERROR "${SHARDSCOPE_TORCH_PYTHON} has no PyTorch. Set SHARDSCOPE_TORCH_PYTHON to a Python that has "
    "2.11 or later, or build without training: -DSHARDSCOPE_TRAINING=OFF.")
endif()
list(POP_FRONT found LIBTORCH_ROOT LIBTORCH_VERSION LIBTORCH_CUDA_VERSION)
if(LIBTORCH_CUDA_VERSION STREQUAL "none")
  set(LIBTORCH_CUDA_VERSION "")
endif()
if(LIBTORCH_VERSION VERSION_LESS 2.11)
  message(FATAL_ERROR "${SHARDSCOPE_TORCH_PYTHON} has PyTorch ${LIBTORCH_VERSION}; training needs 2.11 or later.")
endif()
message(STATUS "libtorch ${LIBTORCH_VERSION}: ${LIBTORCH_ROOT}")

# The wheel's include folder also has its own fmt, protobuf and more, which would hide the system's.
set(headers ${PROJECT_BINARY_DIR}/libtorch)
file(MAKE_DIRECTORY ${headers})
foreach(folder ATen c10 caffe2 torch)
  file(CREATE_LINK ${LIBTORCH_ROOT}/include/${folder} ${headers}/${folder} SYMBOLIC)
endforeach()

add_library(LibTorch::Cpu SHARED IMPORTED GLOBAL)
set_target_properties(LibTorch::Cpu PROPERTIES
  IMPORTED_LOCATION ${LIBTORCH_ROOT}/lib/libtorch_cpu.so
  INTERFACE_INCLUDE_DIRECTORIES "${headers};${headers}/torch/csrc/api/include"
  INTERFACE_LINK_LIBRARIES ${LIBTORCH_ROOT}/lib/libc10.so)
