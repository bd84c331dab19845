find_package(CLI11 REQUIRED)

shardscope_program(shardscope
  SOURCES
    analysis_commands.cpp
    command_line.cpp
    completion_command.cpp
    convert_commands.cpp
    demo_command.cpp
    inspect_command.cpp
    inspect_values.cpp
    main.cpp
    manual_command.cpp
    portable_copy_command.cpp
    run_commands.cpp
    terminal.cpp
    train_command.cpp
    window_commands.cpp
  LIBRARIES shardscope_serve CLI11::CLI11)
shardscope_precompile_standard_headers(shardscope)

# Opening a checkpoint of many tensors is mostly small allocations, and takes twice as long with glibc's allocator.
if(SHARDSCOPE_MIMALLOC)
  find_package(mimalloc REQUIRED)
  target_link_libraries(shardscope PRIVATE mimalloc)
endif()
