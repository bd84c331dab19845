shardscope_library(shardscope_analysis LAYER engine
  SOURCES
    checksums.cpp
    damage.cpp
    diagnosis_training.cpp
    diagnosis_values.cpp
    diff.cpp
    diff_settings.cpp
    doctor.cpp
    examination.cpp
    histogram.cpp
    latest.cpp
    layers.cpp
    non_finite.cpp
    owners.cpp
    probe.cpp
    signal.cpp
    statistics.cpp
    sweep.cpp
    tile.cpp
    value_diff.cpp
    values.cpp
    verify.cpp
  PUBLIC shardscope_checkpoint shardscope_messages shardscope_statistics_kernels)
