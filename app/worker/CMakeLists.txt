shardscope_library(shardscope_token_data SOURCES token_file.cpp HEADERS_OF shardscope_support PUBLIC shardscope_runs)
shardscope_library(shardscope_memory_advice SOURCES out_of_memory.cpp HEADERS_OF shardscope_support PUBLIC shardscope_runs)

set(MPI_DETERMINE_LIBRARY_VERSION ON)
find_package(MPI REQUIRED QUIET COMPONENTS C)
string(REGEX MATCH "^[^,\n]*" mpi "${MPI_C_LIBRARY_VERSION_STRING}")
if(SHARDSCOPE_NO_CUDA)
  set(cuda "no, because ${SHARDSCOPE_NO_CUDA}")
else()
  set(libtorch_cuda ${LIBTORCH_CUDA_VERSION})
  list(JOIN CMAKE_CUDA_ARCHITECTURES " " architectures)
  set(cuda "${CMAKE_CUDA_COMPILER_VERSION} for architectures ${architectures}, with NCCL ${NCCL_VERSION}")
endif()
configure_file(build_facts.cpp.in build_facts.cpp @ONLY)
shardscope_library(shardscope_build_facts SOURCES build_facts.cpp HEADERS_OF shardscope_support PUBLIC shardscope_support)

# The training loop serves the built-in models here, and those of transformers in app/python.
shardscope_library(shardscope_training_run SOURCES background_saver.cpp rank.cpp text_data.cpp training_run.cpp
  PUBLIC shardscope_memory_advice shardscope_token_data shardscope_training)
shardscope_uses_training(shardscope_training_run)
set_target_properties(shardscope_training_run PROPERTIES UNITY_BUILD ON)

shardscope_library(shardscope_worker_main SOURCES main.cpp PUBLIC shardscope_build_facts shardscope_training_run)
shardscope_uses_training(shardscope_worker_main)
# CMake ends the RPATH of a target that it installs with an empty entry, which would load libraries from the working
# folder. So the worker that runs from the build is linked apart from the one to install.
foreach(worker shardscope-worker shardscope_worker_to_install)
  shardscope_program(${worker} SOURCES $<TARGET_OBJECTS:shardscope_worker_main> LIBRARIES shardscope_worker_main)
endforeach()
set_target_properties(shardscope_worker_to_install PROPERTIES
  OUTPUT_NAME shardscope-worker RUNTIME_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR}/to-install)

shardscope_program(shardscope_starter SOURCES starter.cpp LIBRARIES shardscope_build_facts)
set_target_properties(shardscope_starter PROPERTIES
  OUTPUT_NAME shardscope-worker RUNTIME_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR})
