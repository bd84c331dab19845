# Decides whether to build for GPUs. Sets SHARDSCOPE_NO_CUDA to the reason if not; otherwise enables the language and
# imports Cuda::Runtime, Cuda::Nccl and LibTorch::Cuda.
#
# The runtime and NCCL are the very files that libtorch loads, never the toolkit's: a process holds one library of
# each name, and libtorch may need a newer one.

include(CheckLanguage)

function(shardscope_find_cuda)
  if(NOT SHARDSCOPE_CUDA)
    set(SHARDSCOPE_NO_CUDA "SHARDSCOPE_CUDA was off")
  elseif(NOT LIBTORCH_CUDA_VERSION)
    set(SHARDSCOPE_NO_CUDA "its libtorch is for CPUs only")
  else()
    check_language(CUDA)
    if(NOT CMAKE_CUDA_COMPILER)
      set(SHARDSCOPE_NO_CUDA "no working nvcc was on PATH")
      unset(CMAKE_CUDA_COMPILER CACHE) # look again next time
    endif()
  endif()
  return(PROPAGATE SHARDSCOPE_NO_CUDA)
endfunction()

function(shardscope_import_cuda)
  string(REGEX MATCH "^[0-9]+" major ${LIBTORCH_CUDA_VERSION})
  execute_process(COMMAND ldd ${LIBTORCH_ROOT}/lib/libtorch_cuda.so OUTPUT_VARIABLE loaded)
  foreach(name cudart nccl)
    if(loaded MATCHES "lib${name}\\.so[.0-9]* => (/[^\n]*) \\(0x")
      cmake_path(SET ${name} NORMALIZE "${CMAKE_MATCH_1}")
    endif()
  endforeach()
  cmake_path(GET nccl PARENT_PATH nccl_folder)
  find_path(nccl_headers nccl.h HINTS ${nccl_folder}/../include NO_CACHE)

  if(NOT CMAKE_CUDA_COMPILER_VERSION MATCHES "^${major}\\.")
    set(SHARDSCOPE_NO_CUDA "nvcc was ${CMAKE_CUDA_COMPILER_VERSION}, and its libtorch is for CUDA ${LIBTORCH_CUDA_VERSION}")
  elseif(NOT cudart OR NOT nccl OR NOT nccl_headers)
    set(SHARDSCOPE_NO_CUDA "the CUDA runtime or the NCCL of its libtorch was not found")
  else()
    message(STATUS "CUDA ${CMAKE_CUDA_COMPILER_VERSION} with ${nccl}")
    add_library(Cuda::Runtime SHARED IMPORTED GLOBAL)
    set_target_properties(Cuda::Runtime PROPERTIES
      IMPORTED_LOCATION ${cudart} INTERFACE_INCLUDE_DIRECTORIES "${CMAKE_CUDA_TOOLKIT_INCLUDE_DIRECTORIES}")
    # An RPATH, unlike a RUNPATH, comes before a toolkit's NCCL on LD_LIBRARY_PATH.
    add_library(Cuda::Nccl SHARED IMPORTED GLOBAL)
    set_target_properties(Cuda::Nccl PROPERTIES
      IMPORTED_LOCATION ${nccl} INTERFACE_INCLUDE_DIRECTORIES ${nccl_headers}
      INTERFACE_LINK_OPTIONS LINKER:--disable-new-dtags)
    # Only streams and the allocator. The operators are in libtorch_cuda, which is loaded when a GPU is asked for.
    add_library(LibTorch::Cuda SHARED IMPORTED GLOBAL)
    set_target_properties(LibTorch::Cuda PROPERTIES IMPORTED_LOCATION ${LIBTORCH_ROOT}/lib/libc10_cuda.so)
  endif()
  return(PROPAGATE SHARDSCOPE_NO_CUDA)
endfunction()

shardscope_find_cuda()
if(NOT SHARDSCOPE_NO_CUDA)
  # Machine code for both, and PTX of the second for newer cards.
  set(CMAKE_CUDA_ARCHITECTURES "80-real;90" CACHE STRING "GPU architectures to build for")
  enable_language(CUDA)
  set(CMAKE_CUDA_STANDARD 20)
  # CMake knows nvcc's flag for it only from 3.25.2 on.
  set(CMAKE_CUDA20_STANDARD_COMPILE_OPTION -std=c++20)
  set(CMAKE_CUDA20_EXTENSION_COMPILE_OPTION -std=c++20)
  set(CMAKE_CUDA_RUNTIME_LIBRARY None)
  shardscope_import_cuda()
endif()
if(SHARDSCOPE_NO_CUDA)
  message(STATUS "Building without CUDA: ${SHARDSCOPE_NO_CUDA}")
endif()
