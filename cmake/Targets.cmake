# A target may link only targets of its own layer or a lower one.
set(SHARDSCOPE_LAYERS kernels support messages engine service views app)

function(shardscope_configure_target target layer)
  list(FIND SHARDSCOPE_LAYERS ${layer} level)
  if(level EQUAL -1)
    message(FATAL_ERROR "${target}: unknown layer '${layer}'")
  endif()
  set_target_properties(${target} PROPERTIES SHARDSCOPE_LEVEL ${level})
  set_property(GLOBAL APPEND PROPERTY SHARDSCOPE_TARGETS ${target})
  target_include_directories(${target} PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}>)
  # Designated initializers leave members at their defaults on purpose.
  target_compile_options(${target} PRIVATE
    "$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra;-Wno-missing-field-initializers>"
    "$<$<AND:$<COMPILE_LANGUAGE:CXX>,$<BOOL:${SHARDSCOPE_WERROR}>>:-Werror>")
  # g++ 12 reports impossible overlaps inside std::string's operator+ (GCC bug 105329).
  target_compile_options(${target} PRIVATE $<$<COMPILE_LANG_AND_ID:CXX,GNU>:-Wno-restrict>)
endfunction()

# shardscope_library(NAME LAYER layer SOURCES ... [PUBLIC libraries...] [PRIVATE libraries...])
function(shardscope_library target)
  cmake_parse_arguments(ARG "" "LAYER" "SOURCES;PUBLIC;PRIVATE" ${ARGN})
  add_library(${target} STATIC ${ARG_SOURCES})
  target_link_libraries(${target} PUBLIC ${ARG_PUBLIC} PRIVATE ${ARG_PRIVATE})
  shardscope_configure_target(${target} ${ARG_LAYER})
endfunction()

# shardscope_program(NAME SOURCES ... LIBRARIES ...)
function(shardscope_program target)
  cmake_parse_arguments(ARG "" "" "SOURCES;LIBRARIES" ${ARGN})
  add_executable(${target} ${ARG_SOURCES})
  target_link_libraries(${target} PRIVATE ${ARG_LIBRARIES})
  shardscope_configure_target(${target} app)
endfunction()

# shardscope_precompile_standard_headers(TARGETS...) saves about two seconds on each of their sources. Not with clang,
# whose precompiled headers hold times and so keep ccache from serving a new checkout.
function(shardscope_precompile_standard_headers)
  if(CMAKE_CXX_COMPILER_ID STREQUAL GNU)
    foreach(target IN LISTS ARGN)
      target_precompile_headers(${target} PRIVATE <algorithm> <chrono> <filesystem> <functional> <map> <memory> <mutex>
        <set> <unordered_map> <variant> <fmt/format.h>)
    endforeach()
  endif()
endfunction()

# shardscope_embed(TARGET FUNCTION FILES...) compiles files of resources/ into TARGET, so that a copied program is whole.
# It defines `std::vector<Resource> shardscope::FUNCTION()`; see engine/support/resource.h.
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

function(shardscope_check_layers)
  get_property(targets GLOBAL PROPERTY SHARDSCOPE_TARGETS)
  foreach(target IN LISTS targets)
    get_target_property(level ${target} SHARDSCOPE_LEVEL)
    get_target_property(libraries ${target} LINK_LIBRARIES)
    foreach(library IN LISTS libraries)
      if(library IN_LIST targets)
        get_target_property(library_level ${library} SHARDSCOPE_LEVEL)
        if(library_level GREATER level)
          message(FATAL_ERROR "${target} may not link ${library}, which is in a higher layer")
        endif()
      endif()
    endforeach()
  endforeach()
endfunction()
cmake_language(DEFER DIRECTORY ${PROJECT_SOURCE_DIR} CALL shardscope_check_layers)
