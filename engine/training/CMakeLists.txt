find_package(MPI REQUIRED COMPONENTS C GLOBAL)

shardscope_library(shardscope_training FOLDERS .
  PUBLIC LibTorch::Cpu shardscope_runs
  PRIVATE MPI::MPI_C shardscope_device_collectives shardscope_optimizer_kernels)
target_compile_definitions(shardscope_training PUBLIC OMPI_SKIP_MPICXX MPICH_SKIP_MPICXX)
# The time goes into libtorch and the kernels, which this code only calls.
target_compile_options(shardscope_training PRIVATE -O1)
shardscope_precompile(shardscope_training PRIVATE <ATen/core/Tensor.h> <deque> <filesystem> <fmt/core.h> <future> <map>)

# These need neither libtorch nor CUDA, so that tests can run them without a GPU.
set(device_collectives collectives/device_monitor.cpp collectives/device_plan.cpp)
shardscope_library(shardscope_device_collectives SOURCES ${device_collectives} PUBLIC shardscope_support)

if(SHARDSCOPE_NO_CUDA)
  set(left_out collectives/gpu_transports.cpp state/cuda_backend.cpp)
  set_source_files_properties(state/no_cuda.cpp PROPERTIES
    COMPILE_DEFINITIONS "SHARDSCOPE_NO_CUDA=\"${SHARDSCOPE_NO_CUDA}\"")
else()
  set(left_out state/no_cuda.cpp)
  target_link_libraries(shardscope_training PRIVATE shardscope_cuda_kernels Cuda::Nccl LibTorch::Cuda ${CMAKE_DL_LIBS})
endif()
get_target_property(sources shardscope_training SOURCES)
list(REMOVE_ITEM sources ${device_collectives} ${left_out})
set_target_properties(shardscope_training PROPERTIES SOURCES "${sources}")

# Lets a program share the precompiled libtorch headers.
function(shardscope_uses_training target)
  target_compile_options(${target} PRIVATE -O1)
  shardscope_precompile(${target} REUSE_FROM shardscope_training)
endfunction()
