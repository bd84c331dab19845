shardscope_library(shardscope_frames LAYER messages SOURCES command_line_of.cpp frame.cpp PUBLIC shardscope_messages)

shardscope_library(shardscope_serve LAYER service
  SOURCES atlas.cpp jobs.cpp map_operations.cpp registry.cpp server.cpp
  PUBLIC shardscope_frames shardscope_service)
