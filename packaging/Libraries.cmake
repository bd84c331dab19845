# The libraries and headers that find_package(Shardscope) finds.

include(CMakePackageConfigHelpers)
set(package_folder ${CMAKE_INSTALL_LIBDIR}/cmake/Shardscope)

# Installs a header, and those of ours that it includes. All but the public ones go to shardscope/detail/, and the
# #include lines follow, so that a user's own folder named engine/ or kernels/ cannot hide one.
function(shardscope_install_header name component)
  get_property(done GLOBAL PROPERTY SHARDSCOPE_INSTALLED_HEADERS)
  if(name IN_LIST done)
    return()
  endif()
  set_property(GLOBAL APPEND PROPERTY SHARDSCOPE_INSTALLED_HEADERS ${name})
  string(REGEX REPLACE "^shardscope/detail/engine/include/" "" installed shardscope/detail/${name})
  cmake_path(GET installed PARENT_PATH folder)
  set(source ${PROJECT_SOURCE_DIR}/${name})
  set(copy ${CMAKE_CURRENT_BINARY_DIR}/include/${installed})
  add_custom_command(OUTPUT ${copy} DEPENDS ${source} VERBATIM
    COMMAND sed -E "s,^#include \"(.*)\",#include <shardscope/detail/\\1>," ${source} > ${copy})
  target_sources(shardscope_printed PRIVATE ${copy})
  install(FILES ${copy} DESTINATION ${CMAKE_INSTALL_INCLUDEDIR}/${folder} COMPONENT ${component})

  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${source})
  file(STRINGS ${source} lines REGEX "^#include \"")
  foreach(line IN LISTS lines)
    string(REGEX REPLACE "^#include \"(.*)\".*" "\\1" included "${line}")
    shardscope_install_header(${included} ${component})
  endforeach()
endfunction()

# Installs a library, and those of ours that it links.
function(shardscope_install_library target component)
  get_target_property(done ${target} SHARDSCOPE_INSTALLED)
  if(done)
    return()
  endif()
  set_target_properties(${target} PROPERTIES SHARDSCOPE_INSTALLED ON)
  install(TARGETS ${target} EXPORT ${component} DESTINATION ${CMAKE_INSTALL_LIBDIR}/shardscope COMPONENT ${component})
  get_target_property(libraries ${target} INTERFACE_LINK_LIBRARIES)
  string(REGEX MATCHALL "shardscope_[a-z_]+" ours "${libraries}")
  foreach(library IN LISTS ours)
    shardscope_install_library(${library} ${component})
  endforeach()
endfunction()

shardscope_install_library(shardscope_public_engine engine_dev)
shardscope_install_header(engine/include/shardscope/checkpoint.h engine_dev)
shardscope_install_header(engine/include/shardscope/operations.h engine_dev)
install(EXPORT engine_dev NAMESPACE Shardscope:: FILE EngineTargets.cmake
  DESTINATION ${package_folder} COMPONENT engine_dev)
write_basic_package_version_file(ShardscopeConfigVersion.cmake COMPATIBILITY AnyNewerVersion)
install(FILES ShardscopeConfig.cmake ${CMAKE_CURRENT_BINARY_DIR}/ShardscopeConfigVersion.cmake
  DESTINATION ${package_folder} COMPONENT engine_dev)
shardscope_install_copyright(engine_dev libshardscope-dev libhwy-dev)

if(SHARDSCOPE_TRAINING)
  shardscope_install_library(shardscope_public_training training_dev)
  shardscope_install_header(engine/include/shardscope/training.h training_dev)
  install(EXPORT training_dev NAMESPACE Shardscope:: FILE TrainingTargets.cmake
    DESTINATION ${package_folder} COMPONENT training_dev)
  configure_package_config_file(Training.cmake.in Training.cmake
    INSTALL_DESTINATION ${package_folder} PATH_VARS CMAKE_INSTALL_BINDIR NO_SET_AND_CHECK_MACRO
    NO_CHECK_REQUIRED_COMPONENTS_MACRO)
  install(FILES ${CMAKE_CURRENT_BINARY_DIR}/Training.cmake ../cmake/ImportLibTorch.cmake
    DESTINATION ${package_folder} COMPONENT training_dev)
  shardscope_install_copyright(training_dev libshardscope-training-dev libhwy-dev)
endif()
