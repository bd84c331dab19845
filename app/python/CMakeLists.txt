# The module shardscope.torch._native, for the Python and the PyTorch that supply libtorch.
set(Python_EXECUTABLE ${SHARDSCOPE_TORCH_PYTHON})
find_package(Python COMPONENTS Interpreter Development.Module)
if(NOT Python_FOUND)
  message(STATUS "Building without shardscope.torch: ${SHARDSCOPE_TORCH_PYTHON} lacks its headers")
  return()
endif()

shardscope_library(shardscope_script_engine SOURCES process_group.cpp script_engine.cpp script_saver.cpp
  PUBLIC shardscope_training)
shardscope_uses_training(shardscope_script_engine)
set_target_properties(shardscope_script_engine PROPERTIES UNITY_BUILD ON)

Python_add_library(shardscope_native MODULE WITH_SOABI fine_tuning.cpp module.cpp)
shardscope_configure_target(shardscope_native)
target_compile_options(shardscope_native PRIVATE -O1)
target_link_libraries(shardscope_native PRIVATE
  shardscope_script_engine shardscope_training_run ${LIBTORCH_ROOT}/lib/libtorch_python.so)
target_link_options(shardscope_native PRIVATE LINKER:--exclude-libs,ALL)
set_target_properties(shardscope_native PROPERTIES
  OUTPUT_NAME _native LIBRARY_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR} CXX_VISIBILITY_PRESET hidden UNITY_BUILD ON)

set(SHARDSCOPE_NATIVE_MODULE _native.${Python_SOABI}.so CACHE INTERNAL "")
file(CONFIGURE OUTPUT _torch_release.py CONTENT [[
TORCH = "@LIBTORCH_VERSION@"
CUDA = "@LIBTORCH_CUDA_VERSION@"
PYTHON = "@Python_VERSION_MAJOR@.@Python_VERSION_MINOR@"
]])
