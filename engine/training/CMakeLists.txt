find_package(MPI REQUIRED COMPONENTS C GLOBAL)

shardscope_library(shardscope_training LAYER engine
  SOURCES
    block.cpp
    cluster.cpp
    collectives/communicator.cpp
    collectives/mpi_exchange.cpp
    collectives/mpi_transport.cpp
    device.cpp
    divergence.cpp
    engine.cpp
    gradient_reducer.cpp
    model_state.cpp
    models/language_model.cpp
    models/mixture.cpp
    optimizers/compressed_mean.cpp
    optimizers/compressing_optimizer.cpp
    optimizers/one_bit_adam.cpp
    optimizers/one_bit_lamb.cpp
    optimizers/optimizer.cpp
    optimizers/zero_one_adam.cpp
    parameter_gatherer.cpp
    saved_state.cpp
    schedules.cpp
    side_file.cpp
    snapshot.cpp
  PUBLIC LibTorch::Cpu shardscope_checkpoint shardscope_runs
  PRIVATE MPI::MPI_C shardscope_optimizer_kernels)
target_compile_definitions(shardscope_training PUBLIC OMPI_SKIP_MPICXX MPICH_SKIP_MPICXX)
# The time goes into libtorch and the kernels, which this code only calls.
target_compile_options(shardscope_training PRIVATE -O1)
target_precompile_headers(shardscope_training PRIVATE
  <ATen/core/Tensor.h> <deque> <filesystem> <fmt/core.h> <future> <map>)

shardscope_library(shardscope_device_collectives LAYER engine
  SOURCES collectives/device_monitor.cpp collectives/device_plan.cpp PUBLIC shardscope_support Threads::Threads)
if(SHARDSCOPE_NO_CUDA)
  target_sources(shardscope_training PRIVATE no_cuda.cpp)
  set_source_files_properties(no_cuda.cpp PROPERTIES COMPILE_DEFINITIONS "SHARDSCOPE_NO_CUDA=\"${SHARDSCOPE_NO_CUDA}\"")
else()
  target_sources(shardscope_training PRIVATE collectives/gpu_transports.cpp cuda_backend.cpp)
  target_link_libraries(shardscope_training PRIVATE
    shardscope_cuda_kernels shardscope_device_collectives Cuda::Nccl LibTorch::Cuda ${CMAKE_DL_LIBS})
endif()

# Lets a program share the precompiled libtorch headers.
function(shardscope_uses_training target)
  target_compile_options(${target} PRIVATE -O1 -fPIC)
  target_precompile_headers(${target} REUSE_FROM shardscope_training)
endfunction()
