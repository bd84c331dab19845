if(SHARDSCOPE_TESTS)
  shardscope_library(shardscope_simulated_gpu SOURCES simulated_gpu.cpp)
  target_compile_options(shardscope_simulated_gpu PRIVATE
    -O0 -ffp-contract=off -fsanitize=alignment -fsanitize-undefined-trap-on-error)
  shardscope_tests(gpu
    LIBRARIES shardscope_device_collectives shardscope_memory_advice shardscope_pass_cases shardscope_simulated_gpu
    PROGRAMS shardscope-worker)
else()
  # tests/gpu/run has no Qt, and so builds these helpers of the other tests by itself.
  shardscope_library(shardscope_pass_cases SOURCES ../kernels/pass_cases.cpp PUBLIC shardscope_optimizer_kernels)
  shardscope_program(training_probe SOURCES ../training/training_probe.cpp LIBRARIES shardscope_training)
  shardscope_uses_training(training_probe)
  set_target_properties(training_probe PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests/bin)
endif()

if(NOT SHARDSCOPE_NO_CUDA)
  shardscope_program(gpu_kernels SOURCES gpu_kernels.cpp LIBRARIES shardscope_cuda_kernels shardscope_pass_cases)
  shardscope_program(gpu_engine SOURCES gpu_engine.cpp LIBRARIES shardscope_training Cuda::Runtime LibTorch::Cuda)
  shardscope_uses_training(gpu_engine)
  set_target_properties(gpu_kernels gpu_engine PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests/bin)
endif()
