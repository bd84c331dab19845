# Imports the libraries of the PyTorch in the folder `root`, for this build and for users of the installed package. The
# wheel's own TorchConfig.cmake insists on a CUDA toolkit and loads a gigabyte of CUDA libraries into every rank.

# Defines LibTorch::Cpu.
function(shardscope_import_libtorch root)
  # The wheel's include folder also has its own fmt, protobuf and more, which would hide the system's.
  set(headers ${PROJECT_BINARY_DIR}/libtorch)
  file(MAKE_DIRECTORY ${headers})
  foreach(folder ATen c10 caffe2 pybind11 torch)
    file(CREATE_LINK ${root}/include/${folder} ${headers}/${folder} SYMBOLIC)
  endforeach()

  add_library(LibTorch::Cpu SHARED IMPORTED GLOBAL)
  set_target_properties(LibTorch::Cpu PROPERTIES
    IMPORTED_LOCATION ${root}/lib/libtorch_cpu.so
    INTERFACE_INCLUDE_DIRECTORIES "${headers};${headers}/torch/csrc/api/include"
    INTERFACE_LINK_LIBRARIES ${root}/lib/libc10.so)
endfunction()

# Sets `cudart` and `nccl` to the very files that libtorch loads, never the toolkit's: a process holds one library of
# each name, and libtorch may need a newer one.
function(shardscope_find_cuda_libraries root)
  execute_process(COMMAND ldd ${root}/lib/libtorch_cuda.so OUTPUT_VARIABLE loaded)
  foreach(name cudart nccl)
    if(loaded MATCHES "lib${name}\\.so[.0-9]* => (/[^\n]*) \\(0x")
      cmake_path(SET ${name} NORMALIZE "${CMAKE_MATCH_1}")
    endif()
  endforeach()
  return(PROPAGATE cudart nccl)
endfunction()

# Defines Cuda::Runtime, Cuda::Nccl and LibTorch::Cuda, without headers.
function(shardscope_import_cuda_libraries root cudart nccl)
  add_library(Cuda::Runtime SHARED IMPORTED GLOBAL)
  set_target_properties(Cuda::Runtime PROPERTIES IMPORTED_LOCATION ${cudart})
  # An RPATH, unlike a RUNPATH, comes before a toolkit's NCCL on LD_LIBRARY_PATH.
  add_library(Cuda::Nccl SHARED IMPORTED GLOBAL)
  set_target_properties(Cuda::Nccl PROPERTIES
    IMPORTED_LOCATION ${nccl} INTERFACE_LINK_OPTIONS LINKER:--disable-new-dtags)
  # This has only streams and the allocator. The operators are in libtorch_cuda, which loads when a GPU is asked for.
  add_library(LibTorch::Cuda SHARED IMPORTED GLOBAL)
  set_target_properties(LibTorch::Cuda PROPERTIES IMPORTED_LOCATION ${root}/lib/libc10_cuda.so)
endfunction()
