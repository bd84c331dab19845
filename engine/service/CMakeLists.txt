# Requests and replies alone: all that the window needs.
add_library(shardscope_messages INTERFACE)
target_link_libraries(shardscope_messages INTERFACE shardscope_support)

shardscope_library(shardscope_service LAYER service
  SOURCES
    analysis_operations.cpp
    checkpoint_cache.cpp
    conversion.cpp
    crew.cpp
    inspection.cpp
    installation.cpp
    run_operations.cpp
  PUBLIC shardscope_analysis shardscope_checkpoint shardscope_launcher shardscope_messages
  PRIVATE shardscope_instruction_sets)
