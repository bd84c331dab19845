# What a worker needs of a run: its config, its folder and its events.
shardscope_library(shardscope_runs LAYER engine
  SOURCES
    config_document.cpp
    config_model.cpp
    config_optimizer.cpp
    config_reader.cpp
    config_section.cpp
    events.cpp
    model_shapes.cpp
    rank_reporter.cpp
    run_folder.cpp
  PUBLIC shardscope_support)
