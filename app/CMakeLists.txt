add_subdirectory(cli)
if(SHARDSCOPE_GUI)
  add_subdirectory(gui)
endif()
