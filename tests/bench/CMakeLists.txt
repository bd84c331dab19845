shardscope_program(bench_plan SOURCES bench_plan.cpp HEADERS_OF shardscope_support LIBRARIES shardscope_conversion)

add_library(bench_kernels MODULE bench_kernels.cpp)
target_link_libraries(bench_kernels PRIVATE shardscope_optimizer_kernels)
shardscope_configure_target(bench_kernels)
set_target_properties(bench_kernels PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests/bin)

if(SHARDSCOPE_TRAINING)
  shardscope_program(bench_bare SOURCES bench_bare.cpp LIBRARIES shardscope_training)
  shardscope_uses_training(bench_bare)
endif()

if(SHARDSCOPE_GUI)
  foreach(name bench_console bench_runs bench_window)
    shardscope_program(${name} SOURCES ${name}.cpp HEADERS_OF shardscope_window_driver LIBRARIES shardscope_window_driver)
  endforeach()
endif()
