pkg_check_modules(Highway REQUIRED IMPORTED_TARGET GLOBAL libhwy)

shardscope_library(shardscope_instruction_sets SOURCES instruction_sets.cpp PRIVATE PkgConfig::Highway)
shardscope_library(shardscope_convert SOURCES convert.cpp PRIVATE PkgConfig::Highway)

shardscope_library(shardscope_statistics_kernels
  SOURCES exponents.cpp statistics.cpp statistics_reference.cpp sums.cpp
  PRIVATE PkgConfig::Highway)
# With fused multiply-adds, a difference could be within the tolerance on one machine and not on another.
target_compile_options(shardscope_statistics_kernels PRIVATE -ffp-contract=off)

shardscope_library(shardscope_optimizer_kernels
  SOURCES optimizer_highway.cpp optimizer_scalar.cpp
  PRIVATE PkgConfig::Highway)
# Without fused multiply-adds every instruction set gives the same bits, and memory is the limit anyway.
target_compile_options(shardscope_optimizer_kernels PRIVATE -ffp-contract=off)

if(TARGET Cuda::Runtime)
  shardscope_library(shardscope_cuda_kernels SOURCES optimizer_cuda.cu PUBLIC Cuda::Runtime)
  target_compile_options(shardscope_cuda_kernels PRIVATE
    -fmad=false $<$<BOOL:${SHARDSCOPE_WERROR}>:-Werror=all-warnings>)
endif()
