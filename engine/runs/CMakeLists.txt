# What a worker needs of a run: its config, its folder and its events.
shardscope_library(shardscope_runs LAYER engine
  SOURCES
    events.cpp
    rank_reporter.cpp
    run_folder.cpp
  PUBLIC shardscope_support)
