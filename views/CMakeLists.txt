# shardscope_views(NAME [LAYER layer] SOURCES ... [LIBRARIES ...]) adds a library of widgets. All share one precompiled
# header. List the headers that have Q_OBJECT among the sources.
function(shardscope_views target)
  cmake_parse_arguments(ARG "" "LAYER" "SOURCES;LIBRARIES" ${ARGN})
  if(NOT ARG_LAYER)
    set(ARG_LAYER views)
  endif()
  shardscope_library(${target} LAYER ${ARG_LAYER} SOURCES ${ARG_SOURCES}
    PUBLIC ${ARG_LIBRARIES} shardscope_frames Qt6::Widgets QCustomPlotQt6::QCustomPlotQt6)
  set_target_properties(${target} PROPERTIES AUTOMOC ON)
  # Widgets spend their time inside Qt, and -O1 compiles much faster.
  target_compile_options(${target} PRIVATE -O1)
  target_compile_definitions(${target} PUBLIC QCUSTOMPLOT_USE_LIBRARY)
  if(target STREQUAL shardscope_views)
    target_precompile_headers(${target} PRIVATE <QtWidgets> <qcustomplot.h> <filesystem> <fmt/core.h>)
  else()
    target_link_libraries(${target} PUBLIC shardscope_views)
    target_precompile_headers(${target} REUSE_FROM shardscope_views)
  endif()
endfunction()

shardscope_views(shardscope_views
  SOURCES
    common/backend.cpp
    common/export.cpp
    common/job_list.cpp
    common/page.cpp
    common/paths.cpp
    common/place_fields.cpp
    common/plot.cpp
    common/remote.cpp
    common/selection.cpp
    common/table.cpp
    common/theme.cpp
    common/widgets.cpp
    common/workspace.cpp
    common/zoom_view.cpp)
set(theme ${PROJECT_SOURCE_DIR}/resources/theme)
qt_add_resources(shardscope_views theme PREFIX /theme BASE ${theme}
  FILES ${theme}/style.qss ${theme}/check.png ${theme}/down.png ${theme}/up.png)

add_subdirectory(inspector)
add_subdirectory(console)
