shardscope_program(bench_plan SOURCES bench_plan.cpp LIBRARIES shardscope_checkpoint)
set_target_properties(bench_plan PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests/bin)

add_library(bench_kernels MODULE bench_kernels.cpp)
target_link_libraries(bench_kernels PRIVATE shardscope_optimizer_kernels)
shardscope_configure_target(bench_kernels app)
set_target_properties(bench_kernels PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests/bin)

if(SHARDSCOPE_TRAINING)
  shardscope_program(bench_bare SOURCES bench_bare.cpp LIBRARIES shardscope_training)
  shardscope_uses_training(bench_bare)
  set_target_properties(bench_bare PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests/bin)
endif()
