shardscope_test(test_containers SOURCES test_containers.cpp
  LIBRARIES shardscope_checkpoint shardscope_convert PkgConfig::Highway LABELS checkpoint)
shardscope_test(test_formats SOURCES test_formats.cpp PROGRAMS shardscope LABELS checkpoint)
shardscope_test(test_chains SOURCES test_chains.cpp LIBRARIES shardscope_checkpoint LABELS checkpoint)

shardscope_interop_test(test_reshape.py)
shardscope_interop_test(test_torch_formats.py)
shardscope_interop_test(test_split_rules.py)
