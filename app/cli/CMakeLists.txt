find_package(CLI11 REQUIRED)

shardscope_program(shardscope
  SOURCES
    command_line.cpp
    convert_commands.cpp
    inspect_command.cpp
    main.cpp
    terminal.cpp
  LIBRARIES shardscope_service CLI11::CLI11)
