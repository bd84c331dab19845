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

shardscope_library(shardscope_bindings SOURCES fine_tuning.cpp module.cpp
  PUBLIC shardscope_script_engine shardscope_training_run Python::Module ${LIBTORCH_ROOT}/lib/libtorch_python.so)
target_compile_options(shardscope_bindings PRIVATE -O1)
set_target_properties(shardscope_bindings PROPERTIES CXX_VISIBILITY_PRESET hidden UNITY_BUILD ON)

# It is linked twice for the same reason as the worker.
foreach(module shardscope_native shardscope_native_to_install)
  Python_add_library(${module} MODULE WITH_SOABI $<TARGET_OBJECTS:shardscope_bindings>)
  target_link_libraries(${module} PRIVATE shardscope_bindings)
  target_link_options(${module} PRIVATE LINKER:--exclude-libs,ALL)
  set_target_properties(${module} PROPERTIES OUTPUT_NAME _native)
endforeach()
set_target_properties(shardscope_native_to_install PROPERTIES
  LIBRARY_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR}/to-install)

set(SHARDSCOPE_NATIVE_MODULE _native.${Python_SOABI}.so CACHE INTERNAL "")
file(CONFIGURE OUTPUT _torch_release.py CONTENT [[
TORCH = "@LIBTORCH_VERSION@"
CUDA = "@LIBTORCH_CUDA_VERSION@"
PYTHON = "@Python_VERSION_MAJOR@.@Python_VERSION_MINOR@"
]])
