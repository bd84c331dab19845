# find_package(Shardscope) gives Shardscope::engine. The component `training` adds Shardscope::training, and only that
# needs libtorch and MPI.
cmake_policy(VERSION 3.25)

include(CMakeFindDependencyMacro)
find_dependency(Threads)
find_dependency(fmt)
find_dependency(ZLIB)
find_dependency(PkgConfig)
pkg_check_modules(Highway REQUIRED QUIET IMPORTED_TARGET libhwy)
pkg_check_modules(IsaL REQUIRED QUIET IMPORTED_TARGET libisal)
pkg_check_modules(Re2 REQUIRED QUIET IMPORTED_TARGET re2)
pkg_check_modules(Yaml REQUIRED QUIET IMPORTED_TARGET yaml-cpp)
include(${CMAKE_CURRENT_LIST_DIR}/EngineTargets.cmake)
set(Shardscope_engine_FOUND TRUE)

set(Shardscope_training_PROBLEM "Install the package libshardscope-training-dev.")
if("training" IN_LIST Shardscope_FIND_COMPONENTS)
  include(${CMAKE_CURRENT_LIST_DIR}/Training.cmake OPTIONAL)
endif()

foreach(shardscope_component IN LISTS Shardscope_FIND_COMPONENTS)
  if(NOT Shardscope_${shardscope_component}_FOUND)
    set(Shardscope_NOT_FOUND_MESSAGE
      "Shardscope has no component ${shardscope_component} here. ${Shardscope_${shardscope_component}_PROBLEM}")
    if(Shardscope_FIND_REQUIRED_${shardscope_component})
      set(Shardscope_FOUND FALSE)
      return()
    elseif(NOT Shardscope_FIND_QUIETLY)
      message(STATUS "${Shardscope_NOT_FOUND_MESSAGE}")
    endif()
  endif()
endforeach()
