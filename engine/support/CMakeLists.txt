find_path(RAPIDJSON_INCLUDE_DIR rapidjson/reader.h REQUIRED)

shardscope_library(shardscope_support LAYER support
  SOURCES
    fields.cpp
    file.cpp
    json.cpp
    json_text.cpp
    portable_copy.cpp
    printable.cpp
    process.cpp
    task.cpp
    text.cpp
    topology_text.cpp
  PUBLIC fmt::fmt Threads::Threads)
target_include_directories(shardscope_support SYSTEM PRIVATE ${RAPIDJSON_INCLUDE_DIR})
target_compile_definitions(shardscope_support PRIVATE SHARDSCOPE_VERSION="${PROJECT_VERSION}")
