include(LibTorch)
find_package(MPI REQUIRED COMPONENTS C GLOBAL)

shardscope_library(shardscope_training LAYER engine
  SOURCES
    block.cpp
    cluster.cpp
    collectives/communicator.cpp
    collectives/mpi_transport.cpp
    device.cpp
    engine.cpp
    gradient_reducer.cpp
    model_state.cpp
    models/language_model.cpp
    models/mixture.cpp
    no_cuda.cpp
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

# Lets a program share the precompiled libtorch headers.
function(shardscope_uses_training target)
  target_compile_options(${target} PRIVATE -O1 -fPIC)
  target_precompile_headers(${target} REUSE_FROM shardscope_training)
endfunction()
