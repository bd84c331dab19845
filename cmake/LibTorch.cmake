# Imports libtorch from the PyTorch of SHARDSCOPE_TORCH_PYTHON as the target LibTorch::Cpu.
# Sets LIBTORCH_ROOT, LIBTORCH_VERSION and LIBTORCH_CUDA_VERSION (empty for a CPU-only wheel).

if(SKBUILD)
  # pip hides the environment's packages from a build with this variable, and we need its very PyTorch.
  unset(ENV{PYTHONPATH})
  unset(ENV{PYTHONNOUSERSITE})
  set(SHARDSCOPE_TORCH_PYTHON ${Python_EXECUTABLE})
elseif(NOT SHARDSCOPE_TORCH_PYTHON)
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

include(ImportLibTorch)
shardscope_import_libtorch(${LIBTORCH_ROOT})
