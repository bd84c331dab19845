shardscope_library(shardscope_token_data LAYER app SOURCES token_file.cpp PUBLIC shardscope_runs PRIVATE PkgConfig::Re2)
shardscope_library(shardscope_memory_advice LAYER app SOURCES out_of_memory.cpp PUBLIC shardscope_runs)

shardscope_program(shardscope-worker
  SOURCES background_saver.cpp main.cpp training_run.cpp
  LIBRARIES shardscope_memory_advice shardscope_token_data shardscope_training)
shardscope_uses_training(shardscope-worker)
