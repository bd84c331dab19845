find_package(CLI11 REQUIRED)

shardscope_program(shardscope
  SOURCES
    command_line.cpp
    main.cpp
    terminal.cpp
  LIBRARIES shardscope_support CLI11::CLI11)
