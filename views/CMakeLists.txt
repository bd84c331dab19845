# Works like shardscope_library, for code that has Qt signals.
function(shardscope_widgets target)
  shardscope_library(${target} ${ARGN})
  set_target_properties(${target} PROPERTIES AUTOMOC ON)
  # Widgets spend their time inside Qt, and -O1 compiles much faster.
  target_compile_options(${target} PRIVATE -O1)
endfunction()

shardscope_widgets(shardscope_views FOLDERS . PUBLIC shardscope_messages Qt6::Widgets Qt6::Svg
  QCustomPlotQt6::QCustomPlotQt6)
target_compile_definitions(shardscope_views PUBLIC QCUSTOMPLOT_USE_LIBRARY)
shardscope_precompile(shardscope_views PRIVATE <QtWidgets> <qcustomplot.h> <filesystem> <fmt/core.h>)

set(theme ${PROJECT_SOURCE_DIR}/resources/theme)
qt_add_resources(shardscope_views theme PREFIX /theme BASE ${theme}
  FILES ${theme}/style.qss ${theme}/check.png ${theme}/down.png ${theme}/up.png)
