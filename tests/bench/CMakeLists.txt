shardscope_program(bench_plan SOURCES bench_plan.cpp LIBRARIES shardscope_checkpoint)
set_target_properties(bench_plan PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests/bin)
