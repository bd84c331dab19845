# Qt's per-folder QT_TESTCASE_* definitions would keep the tests from sharing one precompiled header.
set_target_properties(Qt6::Test PROPERTIES INTERFACE_COMPILE_DEFINITIONS QT_TESTLIB_LIB)

shardscope_library(shardscope_testing FOLDERS fixtures PUBLIC shardscope_fuzz_targets shardscope_service Qt6::Test)
target_compile_definitions(shardscope_testing
  PUBLIC SHARDSCOPE_SOURCE_DIR="${PROJECT_SOURCE_DIR}" SHARDSCOPE_BIN_DIR="${CMAKE_RUNTIME_OUTPUT_DIRECTORY}")
shardscope_precompile(shardscope_testing PRIVATE <QTest> <deque> <filesystem> <functional> <map> <random> <set>
  <thread> <unordered_map> <fmt/format.h>)
# Tests spend their time in the code under test, and compile twice as fast without optimisation.
target_compile_options(shardscope_testing PUBLIC -O0)

# The tests with the label `checkpoint`, which the sanitize preset builds and runs.
add_custom_target(checkpoint_tests)

# shardscope_tests(FILES... [LIBRARIES ...] [PROGRAMS ...] [LABELS ...] [HEADERS_OF target]) makes a Qt Test program of
# each file. PROGRAMS are those that it runs.
function(shardscope_tests)
  cmake_parse_arguments(ARG "" HEADERS_OF "LIBRARIES;PROGRAMS;LABELS" ${ARGN})
  if(NOT ARG_HEADERS_OF)
    set(ARG_HEADERS_OF shardscope_testing)
  endif()
  foreach(file IN LISTS ARG_UNPARSED_ARGUMENTS)
    cmake_path(GET file STEM name)
    shardscope_program(${name} SOURCES ${file} HEADERS_OF ${ARG_HEADERS_OF} LIBRARIES shardscope_testing ${ARG_LIBRARIES})
    # AUTOMOC would also compile an empty file for each test.
    qt_generate_moc(${file} moc/${name}.moc TARGET ${name})
    target_sources(${name} PRIVATE ${CMAKE_CURRENT_BINARY_DIR}/moc/${name}.moc)
    target_include_directories(${name} PRIVATE ${CMAKE_CURRENT_BINARY_DIR}/moc)
    if(ARG_PROGRAMS)
      add_dependencies(${name} ${ARG_PROGRAMS})
    endif()
    if(checkpoint IN_LIST ARG_LABELS)
      add_dependencies(checkpoint_tests ${name})
    endif()
    add_test(NAME ${name} COMMAND ${name})
    set_tests_properties(${name} PROPERTIES
      LABELS "${ARG_LABELS}" TIMEOUT 900 SKIP_RETURN_CODE 77 ENVIRONMENT QT_QPA_PLATFORM=offscreen)
  endforeach()
endfunction()

# shardscope_interop_tests(NAMES...) runs the pytest files interop/test_NAME.py against the built programs.
function(shardscope_interop_tests)
  foreach(name IN LISTS ARGN)
    add_test(NAME interop_test_${name} COMMAND ${SHARDSCOPE_PYTHON} -B -m pytest -q -p no:cacheprovider
      ${PROJECT_SOURCE_DIR}/tests/interop/test_${name}.py)
    set_tests_properties(interop_test_${name} PROPERTIES
      LABELS interop TIMEOUT 1800 ENVIRONMENT SHARDSCOPE_BUILD=${PROJECT_BINARY_DIR})
  endforeach()
endfunction()

set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests/bin)
add_subdirectory(fuzz)

add_test(NAME test_includes
  COMMAND ${SHARDSCOPE_PYTHON} -B -m pytest -q -p no:cacheprovider ${CMAKE_CURRENT_SOURCE_DIR}/test_includes.py)
shardscope_tests(support/test_support.cpp models/test_family.cpp)
shardscope_program(spec_probe SOURCES models/spec_probe.cpp HEADERS_OF shardscope_support LIBRARIES shardscope_models)
shardscope_tests(containers/test_containers.cpp layout/test_read_ahead.cpp conversion/test_chains.cpp
  edits/test_expressions.cpp storage/test_stores.cpp
  LIBRARIES PkgConfig::Highway LABELS checkpoint)
shardscope_tests(analysis/test_bad_input.cpp analysis/test_doctor.cpp analysis/test_non_finite.cpp
  analysis/test_statistics.cpp analysis/test_verify.cpp conversion/test_distributed_write.cpp conversion/test_faults.cpp
  conversion/test_replacement.cpp formats/test_folders.cpp formats/test_formats.cpp service/test_serve.cpp
  LIBRARIES PkgConfig::Highway PROGRAMS shardscope LABELS checkpoint)
shardscope_tests(runs/test_run_config.cpp runs/test_run_inputs.cpp runs/test_run_watch.cpp PROGRAMS shardscope)
shardscope_interop_tests(autotp diff doctor foreign_files frozen_parameters ledger muon parallel_experts
  parameter_order pretrained reshape split_rules tied_layers torch_formats trainer)

shardscope_library(shardscope_pass_cases SOURCES kernels/pass_cases.cpp PUBLIC shardscope_optimizer_kernels)
shardscope_tests(kernels/test_optimizer_kernels.cpp LIBRARIES shardscope_pass_cases PkgConfig::Highway)

if(SHARDSCOPE_TRAINING)
  shardscope_program(training_probe SOURCES training/training_probe.cpp LIBRARIES shardscope_training)
  shardscope_uses_training(training_probe)
  shardscope_tests(training/test_training_library.cpp LIBRARIES shardscope_token_data
    PROGRAMS own_module training_probe)
  shardscope_tests(runs/test_launch.cpp training/test_training_recovery.cpp training/test_training_runs.cpp
    PROGRAMS programs)
  shardscope_tests(runs/test_cluster.cpp PROGRAMS programs LABELS cluster)
  shardscope_interop_tests(config_meaning tensorboard training)
  add_subdirectory(gpu)
endif()

if(SHARDSCOPE_GUI)
  shardscope_library(shardscope_window_driver SOURCES views/driver.cpp PUBLIC shardscope_testing shardscope_window)
  shardscope_precompile(shardscope_window_driver PRIVATE <QtWidgets> <QTest> <qcustomplot.h> <filesystem> <fmt/core.h>)
  set(driven LIBRARIES shardscope_window_driver HEADERS_OF shardscope_window_driver PROGRAMS programs)
  shardscope_tests(views/test_console.cpp views/test_verdicts.cpp views/test_window.cpp ${driven} LABELS window)
  shardscope_tests(views/test_remote.cpp ${driven} LABELS window cluster)
endif()

add_subdirectory(packaging)
add_subdirectory(bench)
