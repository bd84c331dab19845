# The window is a library, so that tests can drive it.
shardscope_widgets(shardscope_window FOLDERS window HEADERS_OF shardscope_views PUBLIC shardscope_views)
set(icon ${PROJECT_SOURCE_DIR}/resources/icon)
qt_add_resources(shardscope_window icon PREFIX /icon BASE ${icon} FILES ${icon}/shardscope.png)
file(GLOB_RECURSE manual CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/docs/*.md)
qt_add_resources(shardscope_window manual PREFIX /manual BASE ${PROJECT_SOURCE_DIR}/docs FILES ${manual})

shardscope_program(shardscope-gui SOURCES main.cpp HEADERS_OF shardscope_views LIBRARIES shardscope_window)
target_compile_options(shardscope-gui PRIVATE -O1)
add_dependencies(shardscope-gui shardscope)
