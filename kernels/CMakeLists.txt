pkg_check_modules(Highway REQUIRED IMPORTED_TARGET GLOBAL libhwy)

shardscope_library(shardscope_convert LAYER kernels SOURCES convert.cpp PRIVATE PkgConfig::Highway)
