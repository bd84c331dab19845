shardscope_library(shardscope_window_fixtures LAYER app SOURCES fixtures.cpp PUBLIC shardscope_testing)
shardscope_test(test_serve SOURCES test_serve.cpp LIBRARIES shardscope_window_fixtures shardscope_serve
  PROGRAMS shardscope LABELS checkpoint)

if(SHARDSCOPE_GUI)
  shardscope_library(shardscope_window_driver LAYER app SOURCES driver.cpp
    PUBLIC shardscope_window_fixtures shardscope_window)
  shardscope_test(test_window OWN_HEADERS SOURCES test_window.cpp LIBRARIES shardscope_window_driver
    PROGRAMS shardscope-gui LABELS window)

  shardscope_test(test_verdicts OWN_HEADERS SOURCES test_verdicts.cpp LIBRARIES shardscope_window_driver
    PROGRAMS shardscope LABELS window)

  shardscope_test(test_remote OWN_HEADERS SOURCES test_remote.cpp LIBRARIES shardscope_window_driver
    PROGRAMS shardscope LABELS window cluster)

  shardscope_program(bench_window SOURCES ../bench/bench_window.cpp LIBRARIES shardscope_window_driver)
  set_target_properties(bench_window PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests/bin)
endif()
