# This folder is also a project of its own, on an installed Shardscope: cmake -S examples -B build-examples
cmake_minimum_required(VERSION 3.25)
if(NOT TARGET Shardscope::engine)
  project(ShardscopeExamples LANGUAGES CXX)
  find_package(Shardscope 0.1 REQUIRED OPTIONAL_COMPONENTS training)
endif()
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR})

add_executable(tensor_norms tensor_norms.cpp)
target_link_libraries(tensor_norms PRIVATE Shardscope::engine)

if(TARGET Shardscope::training)
  add_executable(own_module own_module.cpp)
  target_link_libraries(own_module PRIVATE Shardscope::training)
endif()
