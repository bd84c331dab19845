shardscope_views(shardscope_console
  SOURCES
    bar_chart.cpp
    compression_page.cpp
    config_form.cpp
    new_run_page.cpp
    run_header.cpp
    run_page.cpp
    run_panels.cpp
    step_chart.cpp
  LIBRARIES shardscope_inspector shardscope_runs)
