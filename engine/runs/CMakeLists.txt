# What a worker needs of a run: its config, its folder and its events.
shardscope_library(shardscope_runs LAYER engine
  SOURCES
    config_document.cpp
    config_model.cpp
    config_optimizer.cpp
    config_reader.cpp
    config_section.cpp
    config_text.cpp
    events.cpp
    model_document.cpp
    model_shapes.cpp
    rank_reporter.cpp
    run_folder.cpp
  PUBLIC shardscope_support)

# Launching runs, and watching them.
shardscope_library(shardscope_launcher LAYER engine
  SOURCES
    launch/data_checks.cpp
    launch/examples.cpp
    launch/model_match.cpp
    launch/mpirun.cpp
    launch/planned_layout.cpp
    launch/prediction.cpp
    launch/preflight.cpp
    launch/resume.cpp
    launch/run_plan.cpp
    launch/slurm.cpp
    launch/supervisor.cpp
    launch/watchdog.cpp
    watch/compression.cpp
    watch/compression_checkpoint.cpp
    watch/event_file.cpp
    watch/foreign_run.cpp
    watch/history.cpp
    watch/run_report.cpp
    watch/series.cpp
    watch/status.cpp
    watch/tensorboard.cpp
  PUBLIC shardscope_runs shardscope_checkpoint shardscope_messages
  PRIVATE shardscope_analysis PkgConfig::IsaL PkgConfig::Re2)
shardscope_embed(shardscope_launcher exampleResources
  examples/zero2.json
  examples/onebit-adam.json
  examples/onebit-adam-zero1.json
  examples/onebit-lamb.json
  examples/zero-one-adam.json
  examples/llama-zero3.json
  examples/moe-zero2.json
  examples/corpus.txt)
