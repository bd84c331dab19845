# A library, so that tests drive the real window.
shardscope_views(shardscope_window LAYER app
  SOURCES
    link_banner.cpp
    main_window.cpp
    main_window_menus.cpp
    pages.cpp
    recent_items.cpp
    start_page.cpp
  LIBRARIES
    shardscope_console
    shardscope_inspector)
set(icon ${PROJECT_SOURCE_DIR}/resources/icon)
qt_add_resources(shardscope_window icon PREFIX /icon BASE ${icon} FILES ${icon}/shardscope.png)

shardscope_program(shardscope-gui SOURCES main.cpp LIBRARIES shardscope_window)
add_dependencies(shardscope-gui shardscope)
