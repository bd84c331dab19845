# Qt's per-folder QT_TESTCASE_* definitions would keep the tests from sharing one precompiled header.
set_target_properties(Qt6::Test PROPERTIES INTERFACE_COMPILE_DEFINITIONS QT_TESTLIB_LIB)

shardscope_library(shardscope_testing FOLDERS fixtures SOURCES main.cpp
  PUBLIC shardscope_fuzz_targets shardscope_service Qt6::Test)
target_compile_definitions(shardscope_testing
  PUBLIC SHARDSCOPE_SOURCE_DIR="${PROJECT_SOURCE_DIR}" SHARDSCOPE_BIN_DIR="${CMAKE_RUNTIME_OUTPUT_DIRECTORY}")
shardscope_precompile(shardscope_testing PRIVATE <QTest> <deque> <filesystem> <functional> <map> <random> <set>
  <thread> <unordered_map> <fmt/format.h>)
# Tests spend their time in the code under test, and compile twice as fast without optimisation.
target_compile_options(shardscope_testing PUBLIC -O0)

# This target builds the tests with the label `checkpoint`, which the sanitize preset runs.
add_custom_target(checkpoint_tests)

# ctest starts the costliest tests first, so that no long one runs alone at the end. Those that set no cost of their own
# cost their place in this list, which ends with the longest.
set(long_tests test_bad_input test_verify test_verdicts test_remote test_console test_journeys
  test_distributed_write test_chains
  test_faults test_formats test_training_library test_training_recovery test_window test_replacement test_launch
  test_training_runs)

# shardscope_tests(FOLDERS... [EXCEPT names...] [LIBRARIES ...] [PROGRAMS ...] [LABELS ...] [HEADERS_OF target])
# compiles each folder's test_*.cpp as one unit into the program FOLDER_tests, and makes a test of each file. PROGRAMS
# are those that the tests run.
function(shardscope_tests)
  cmake_parse_arguments(ARG "" HEADERS_OF "EXCEPT;LIBRARIES;PROGRAMS;LABELS" ${ARGN})
  if(NOT ARG_HEADERS_OF)
    set(ARG_HEADERS_OF shardscope_testing)
  endif()
  foreach(folder IN LISTS ARG_UNPARSED_ARGUMENTS)
    set(program ${folder}_tests)
    shardscope_program(${program} HEADERS_OF ${ARG_HEADERS_OF} LIBRARIES shardscope_testing ${ARG_LIBRARIES})
    set_target_properties(${program} PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
    target_include_directories(${program} PRIVATE ${CMAKE_CURRENT_BINARY_DIR}/moc)
    if(ARG_PROGRAMS)
      add_dependencies(${program} ${ARG_PROGRAMS})
    endif()
    if(checkpoint IN_LIST ARG_LABELS)
      add_dependencies(checkpoint_tests ${program})
    endif()
    file(GLOB files CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/tests/${folder}/test_*.cpp)
    foreach(file IN LISTS files)
      cmake_path(GET file STEM name)
      if(NOT name IN_LIST ARG_EXCEPT)
        # AUTOMOC would also compile an empty file for each program.
        qt_generate_moc(${file} moc/${name}.moc TARGET ${program})
        target_sources(${program} PRIVATE ${file} ${CMAKE_CURRENT_BINARY_DIR}/moc/${name}.moc)
        add_test(NAME ${name} COMMAND ${program} ${name})
        list(FIND long_tests ${name} place)
        math(EXPR cost "${place} + 1")
        # Qt Test's own limit of five minutes counts all rows of a function together, which a slow machine can pass.
        set_tests_properties(${name} PROPERTIES LABELS "${ARG_LABELS}" COST ${cost} TIMEOUT 900 SKIP_RETURN_CODE 77
          ENVIRONMENT "QT_QPA_PLATFORM=offscreen;QTEST_FUNCTION_TIMEOUT=840000")
      endif()
    endforeach()
  endforeach()
endfunction()

# shardscope_interop_tests(NAME FILES...) runs the pytest files as one test, which imports the judges only once.
function(shardscope_interop_tests name)
  add_test(NAME ${name} COMMAND ${SHARDSCOPE_PYTHON} -B judge_pool.py ${ARGN}
    WORKING_DIRECTORY ${CMAKE_CURRENT_SOURCE_DIR}/interop)
  set_tests_properties(${name} PROPERTIES
    LABELS interop TIMEOUT 1800 COST 100 ENVIRONMENT SHARDSCOPE_BUILD=${PROJECT_BINARY_DIR})
endfunction()

set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests/bin)
add_subdirectory(fuzz)

add_test(NAME test_includes
  COMMAND ${SHARDSCOPE_PYTHON} -B -m pytest -q -p no:cacheprovider ${CMAKE_CURRENT_SOURCE_DIR}/test_includes.py)
shardscope_tests(models support)
shardscope_tests(containers edits layout storage LIBRARIES PkgConfig::Highway LABELS checkpoint)
shardscope_tests(analysis conversion formats service LIBRARIES PkgConfig::Highway PROGRAMS shardscope LABELS checkpoint)
add_test(NAME test_released_interface COMMAND ${SHARDSCOPE_PYTHON} -B
  ${CMAKE_CURRENT_SOURCE_DIR}/service/test_released_interface.py ${PROJECT_BINARY_DIR}/bin)
set_tests_properties(test_released_interface PROPERTIES TIMEOUT 300)

set(training_judges test_config_meaning.py test_fine_tuning.py test_script_engine.py test_script_habits.py
  test_shared_file_systems.py test_tensorboard.py test_training.py)
file(GLOB checkpoint_judges CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR}/interop interop/test_*.py)
list(REMOVE_ITEM checkpoint_judges ${training_judges})
# Two parts take the files in turn. Each further part would import the judges once more.
set(part 1)
foreach(file IN LISTS checkpoint_judges)
  list(APPEND judges_of_part_${part} ${file})
  math(EXPR part "3 - ${part}")
endforeach()
foreach(part 1 2)
  shardscope_interop_tests(interop_checkpoints_${part} ${judges_of_part_${part}})
  set_property(TEST interop_checkpoints_${part} APPEND PROPERTY ENVIRONMENT HF_HUB_OFFLINE=1)
endforeach()

shardscope_library(shardscope_pass_cases SOURCES kernels/pass_cases.cpp PUBLIC shardscope_optimizer_kernels)
shardscope_tests(kernels LIBRARIES shardscope_pass_cases shardscope_statistics_kernels PkgConfig::Highway)

if(SHARDSCOPE_TRAINING)
  shardscope_program(training_probe SOURCES training/training_probe.cpp LIBRARIES shardscope_training)
  shardscope_uses_training(training_probe)
  shardscope_tests(training PROGRAMS own_module programs training_probe)
  shardscope_tests(runs PROGRAMS programs)
  set_tests_properties(test_cluster PROPERTIES LABELS cluster COST 200)
  shardscope_interop_tests(interop_training ${training_judges})
  add_subdirectory(gpu)
else()
  shardscope_tests(runs EXCEPT test_cluster test_launch PROGRAMS shardscope)
endif()

if(SHARDSCOPE_GUI)
  shardscope_library(shardscope_window_driver SOURCES views/driver.cpp PUBLIC shardscope_testing shardscope_window)
  shardscope_precompile(shardscope_window_driver PRIVATE <QtWidgets> <QTest> <qcustomplot.h> <filesystem> <fmt/core.h>)
  shardscope_tests(views LIBRARIES shardscope_window_driver HEADERS_OF shardscope_window_driver PROGRAMS programs
    LABELS window)
  set_property(TEST test_remote APPEND PROPERTY LABELS cluster)
endif()

add_subdirectory(packaging)
add_subdirectory(bench)
