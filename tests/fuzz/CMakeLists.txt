shardscope_library(shardscope_fuzz_targets
  SOURCES checkpoint_targets.cpp parser_targets.cpp
  PUBLIC shardscope_runs)
target_compile_definitions(shardscope_fuzz_targets PRIVATE SHARDSCOPE_SOURCE_DIR="${PROJECT_SOURCE_DIR}")

if(SHARDSCOPE_SANITIZERS MATCHES fuzzer)
  shardscope_program(shardscope-fuzz SOURCES fuzzer_main.cpp LIBRARIES shardscope_fuzz_targets)
  target_link_options(shardscope-fuzz PRIVATE -fsanitize=fuzzer)
else()
  target_compile_options(shardscope_fuzz_targets PRIVATE -O0)
endif()
