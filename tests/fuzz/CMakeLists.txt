# The reader of token files needs no libtorch, so it is fuzzed even where the worker is not built.
if(NOT TARGET shardscope_token_data)
  shardscope_library(shardscope_token_data SOURCES ../../app/worker/token_file.cpp PUBLIC shardscope_runs)
endif()

shardscope_library(shardscope_fuzz_targets
  SOURCES checkpoint_targets.cpp parser_targets.cpp targets.cpp text_targets.cpp
  PUBLIC shardscope_runs shardscope_token_data)
set_target_properties(shardscope_fuzz_targets PROPERTIES UNITY_BUILD ON)
target_compile_definitions(shardscope_fuzz_targets PRIVATE SHARDSCOPE_SOURCE_DIR="${PROJECT_SOURCE_DIR}")

if(SHARDSCOPE_SANITIZERS MATCHES fuzzer)
  shardscope_program(shardscope-fuzz SOURCES fuzzer_main.cpp LIBRARIES shardscope_fuzz_targets)
  target_link_options(shardscope-fuzz PRIVATE -fsanitize=fuzzer)
else()
  target_compile_options(shardscope_fuzz_targets PRIVATE -O0)
endif()
