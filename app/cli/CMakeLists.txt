find_package(CLI11 REQUIRED)

shardscope_program(shardscope FOLDERS . HEADERS_OF shardscope_support LIBRARIES shardscope_service CLI11::CLI11)
target_compile_options(shardscope PRIVATE -O1)
# Opening a checkpoint of many tensors is mostly small allocations, and takes twice as long with glibc's allocator.
if(SHARDSCOPE_MIMALLOC)
  find_package(mimalloc REQUIRED)
  target_link_libraries(shardscope PRIVATE mimalloc)
endif()
