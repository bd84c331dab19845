# These functions define our targets. tests/test_includes.py checks which folder may use which.

include(CheckLinkerFlag)
check_linker_flag(CXX -fuse-ld=mold SHARDSCOPE_HAS_MOLD)
if(SHARDSCOPE_HAS_MOLD)
  add_link_options(-fuse-ld=mold)
endif()

function(shardscope_configure_target target)
  target_include_directories(${target} PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}>)
  # Designated initializers leave members at their defaults on purpose.
  target_compile_options(${target} PRIVATE
    "$<$<COMPILE_LANGUAGE:CXX>:-fPIC;-Wall;-Wextra;-Wno-missing-field-initializers>"
    "$<$<AND:$<COMPILE_LANGUAGE:CXX>,$<BOOL:${SHARDSCOPE_WERROR}>>:-Werror>")
  # g++ 12 reports impossible overlaps inside std::string's operator+ (GCC bug 105329), and takes the anonymous
  # namespace of a source in a unity build for that of a header.
  target_compile_options(${target} PRIVATE $<$<COMPILE_LANG_AND_ID:CXX,GNU>:-Wno-restrict -Wno-subobject-linkage>)
  # Collecting its own garbage costs g++ a fifth of its time, so it may take 1 GiB before it starts.
  target_compile_options(${target} PRIVATE $<$<COMPILE_LANG_AND_ID:CXX,GNU>:--param=ggc-min-heapsize=1048576>)
endfunction()

# Adds all sources in and below the folders. Those of one folder are compiled together, because most of a compiler's
# time goes into the templates that they share. So two of them cannot use one name in their anonymous namespaces.
function(shardscope_add_folders target)
  list(TRANSFORM ARGN APPEND /*.cpp OUTPUT_VARIABLE patterns)
  file(GLOB_RECURSE sources CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR} ${patterns})
  target_sources(${target} PRIVATE ${sources})
  set_target_properties(${target} PROPERTIES UNITY_BUILD ON UNITY_BUILD_MODE GROUP)
  # The slowest folders are two units, so that a change is built soon. The second has the sources that start so.
  string(JOIN | secondUnits cli/command_line dcp/[r-z] deepspeed/reader/[r-z] deepspeed/writer/target_[g-z]
    engine/models/[p-z] inspector/[r-z] megatron/[n-z] ranks/[s-z])
  foreach(source IN LISTS sources)
    cmake_path(GET source PARENT_PATH folder)
    string(MAKE_C_IDENTIFIER "${folder}" group)
    if(${CMAKE_CURRENT_SOURCE_DIR}/${source} MATCHES "/(${secondUnits})[^/]*$")
      string(APPEND group _2)
    endif()
    set_source_files_properties(${source} PROPERTIES UNITY_GROUP ${group}_)
  endforeach()
endfunction()

# shardscope_library(NAME [FOLDERS ...] [SOURCES ...] [HEADERS_OF target] [PUBLIC libraries...] [PRIVATE libraries...])
# HEADERS_OF names the target whose precompiled header it shares.
function(shardscope_library target)
  cmake_parse_arguments(ARG "" HEADERS_OF "FOLDERS;SOURCES;PUBLIC;PRIVATE" ${ARGN})
  add_library(${target} STATIC ${ARG_SOURCES})
  target_link_libraries(${target} PUBLIC ${ARG_PUBLIC} PRIVATE ${ARG_PRIVATE})
  shardscope_configure_sources(${target})
endfunction()

# shardscope_program(NAME [FOLDERS ...] [SOURCES ...] [HEADERS_OF target] LIBRARIES ...)
function(shardscope_program target)
  cmake_parse_arguments(ARG "" HEADERS_OF "FOLDERS;SOURCES;LIBRARIES" ${ARGN})
  add_executable(${target} ${ARG_SOURCES})
  target_link_libraries(${target} PRIVATE ${ARG_LIBRARIES})
  set_target_properties(${target} PROPERTIES POSITION_INDEPENDENT_CODE OFF)
  shardscope_configure_sources(${target})
endfunction()

macro(shardscope_configure_sources target)
  shardscope_configure_target(${target})
  if(ARG_FOLDERS)
    shardscope_add_folders(${target} ${ARG_FOLDERS})
  endif()
  if(ARG_HEADERS_OF)
    shardscope_precompile(${target} REUSE_FROM ${ARG_HEADERS_OF})
  endif()
endmacro()

# Precompiles headers, except with Clang, whose headers hold times and so keep ccache from serving a new checkout.
function(shardscope_precompile target)
  if(CMAKE_CXX_COMPILER_ID STREQUAL GNU)
    target_precompile_headers(${target} ${ARGN})
  endif()
endfunction()

# shardscope_embed(TARGET FUNCTION FILES...) compiles files of resources/ into TARGET, so that a program can be copied
# alone. It defines `std::vector<Resource> shardscope::FUNCTION()`; see engine/support/resource.h.
function(shardscope_embed target function)
  set(entries "")
  foreach(name IN LISTS ARGN)
    set(path ${PROJECT_SOURCE_DIR}/resources/${name})
    set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${path})
    file(READ ${path} hex HEX)
    file(SIZE ${path} size)
    string(REGEX REPLACE "(..)" "\\\\x\\1" escaped "${hex}")
    string(APPEND entries "        {\"${name}\", {\"${escaped}\", ${size}}},\n")
  endforeach()
  file(CONFIGURE OUTPUT ${function}.cpp @ONLY CONTENT [[
#include "engine/support/resource.h"
namespace shardscope {
std::vector<Resource> @function@() {
    return {
@entries@    };
}
}
]])
  target_sources(${target} PRIVATE ${CMAKE_CURRENT_BINARY_DIR}/${function}.cpp)
endfunction()
