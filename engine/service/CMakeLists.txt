# Requests and replies alone: all that the window needs.
add_library(shardscope_messages INTERFACE)
target_link_libraries(shardscope_messages INTERFACE shardscope_support)
