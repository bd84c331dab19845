shardscope_library(shardscope_planting LAYER app
  SOURCES planting.cpp traced_run.cpp
  PUBLIC shardscope_conversion_fixtures shardscope_service shardscope_analysis shardscope_fuzz_targets)

foreach(name test_bad_input test_doctor test_faults test_non_finite test_replacement test_shares test_statistics test_verify)
  shardscope_test(${name} SOURCES ${name}.cpp LIBRARIES shardscope_planting PROGRAMS shardscope LABELS checkpoint)
endforeach()
target_link_libraries(test_non_finite PRIVATE PkgConfig::Highway)
target_link_libraries(test_statistics PRIVATE PkgConfig::Highway)
shardscope_interop_test(test_diff.py)
shardscope_interop_test(test_doctor.py)
