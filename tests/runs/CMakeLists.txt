shardscope_library(shardscope_run_fixtures LAYER app SOURCES run_fixtures.cpp PUBLIC shardscope_testing shardscope_runs)
set(libraries shardscope_run_fixtures shardscope_launcher)

shardscope_test(test_run_config SOURCES test_run_config.cpp LIBRARIES ${libraries})
shardscope_test(test_run_inputs SOURCES test_run_inputs.cpp LIBRARIES ${libraries})
shardscope_test(test_run_watch SOURCES test_run_watch.cpp LIBRARIES ${libraries} PROGRAMS shardscope)
if(TARGET shardscope-worker)
  shardscope_test(test_launch SOURCES test_launch.cpp LIBRARIES ${libraries} PROGRAMS shardscope shardscope-worker)
  if(SHARDSCOPE_GUI)
    add_dependencies(test_launch shardscope-gui)
  endif()
  shardscope_interop_test(test_tensorboard.py)
  shardscope_test(test_cluster SOURCES test_cluster.cpp LIBRARIES shardscope_conversion_fixtures shardscope_run_fixtures
    PROGRAMS shardscope shardscope-worker LABELS cluster)
  set_tests_properties(test_cluster PROPERTIES SKIP_RETURN_CODE 77)
endif()
if(SHARDSCOPE_GUI)
  shardscope_test(test_console OWN_HEADERS SOURCES test_console.cpp
    LIBRARIES shardscope_run_fixtures shardscope_window_driver PROGRAMS shardscope-gui LABELS window)
  shardscope_program(bench_console SOURCES ../bench/bench_console.cpp
    LIBRARIES shardscope_run_fixtures shardscope_window_driver)
  set_target_properties(bench_console PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests/bin)
endif()
