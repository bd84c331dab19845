# Qt's per-folder QT_TESTCASE_* definitions would keep the tests from sharing one precompiled header.
set_target_properties(Qt6::Test PROPERTIES INTERFACE_COMPILE_DEFINITIONS QT_TESTLIB_LIB)

shardscope_library(shardscope_testing LAYER app SOURCES support/testing.cpp PUBLIC shardscope_support Qt6::Test)
target_compile_definitions(shardscope_testing PUBLIC
  SHARDSCOPE_SOURCE_DIR="${PROJECT_SOURCE_DIR}" SHARDSCOPE_BIN_DIR="${CMAKE_RUNTIME_OUTPUT_DIRECTORY}")
target_precompile_headers(shardscope_testing PRIVATE <QTest> <filesystem> <functional> <random> <fmt/core.h>)
# Tests spend their time in the code under test, and compile twice as fast without optimisation.
target_compile_options(shardscope_testing PUBLIC -O0)

# The tests with the label `checkpoint`, which the sanitize preset builds and runs.
add_custom_target(checkpoint_tests)

# shardscope_test(NAME SOURCES ... [LIBRARIES ...] [PROGRAMS ...] [LABELS ...] [OWN_HEADERS]) adds a Qt Test program.
# PROGRAMS are those that it runs. OWN_HEADERS is for tests whose flags do not fit the shared precompiled header.
function(shardscope_test name)
  cmake_parse_arguments(ARG "OWN_HEADERS" "" "SOURCES;LIBRARIES;PROGRAMS;LABELS" ${ARGN})
  shardscope_program(${name} SOURCES ${ARG_SOURCES} LIBRARIES shardscope_testing ${ARG_LIBRARIES})
  set_target_properties(${name} PROPERTIES AUTOMOC ON RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests/bin)
  if(NOT ARG_OWN_HEADERS)
    target_compile_options(${name} PRIVATE -fPIC)
    target_precompile_headers(${name} REUSE_FROM shardscope_testing)
  endif()
  if(ARG_PROGRAMS)
    add_dependencies(${name} ${ARG_PROGRAMS})
  endif()
  if(checkpoint IN_LIST ARG_LABELS)
    add_dependencies(checkpoint_tests ${name})
  endif()
  add_test(NAME ${name} COMMAND ${name})
  set_tests_properties(${name} PROPERTIES LABELS "${ARG_LABELS}" TIMEOUT 900 ENVIRONMENT QT_QPA_PLATFORM=offscreen)
endfunction()

# shardscope_interop_test(FILE) runs a pytest file of tests/interop/ against the built programs.
function(shardscope_interop_test file)
  cmake_path(GET file STEM name)
  add_test(NAME interop_${name}
    COMMAND ${SHARDSCOPE_PYTHON} -B -m pytest -q -p no:cacheprovider ${PROJECT_SOURCE_DIR}/tests/interop/${file})
  set_tests_properties(interop_${name} PROPERTIES LABELS interop TIMEOUT 1800
    ENVIRONMENT SHARDSCOPE_BUILD=${PROJECT_BINARY_DIR})
endfunction()

add_subdirectory(support)
add_subdirectory(kernels)
if(SHARDSCOPE_TRAINING)
  add_subdirectory(training)
  add_subdirectory(gpu)
endif()
add_subdirectory(checkpoint)
add_subdirectory(window)
add_subdirectory(runs)
add_subdirectory(analysis)
add_subdirectory(packaging)
add_subdirectory(bench)
add_subdirectory(fuzz)
