add_subdirectory(support)
add_subdirectory(checkpoint)
add_subdirectory(analysis)
add_subdirectory(runs)
add_subdirectory(service)
add_subdirectory(service/serve)
shardscope_precompile_standard_headers(shardscope_checkpoint shardscope_analysis shardscope_runs shardscope_launcher
  shardscope_service shardscope_serve)
if(SHARDSCOPE_TRAINING)
  add_subdirectory(training)
endif()

# shardscope_public_library(NAME LIBRARY) adds Shardscope::NAME, through which other projects use LIBRARY.
function(shardscope_public_library name library)
  add_library(shardscope_public_${name} INTERFACE)
  add_library(Shardscope::${name} ALIAS shardscope_public_${name})
  set_target_properties(shardscope_public_${name} PROPERTIES EXPORT_NAME ${name})
  target_link_libraries(shardscope_public_${name} INTERFACE ${library})
  target_compile_features(shardscope_public_${name} INTERFACE cxx_std_20)
  target_include_directories(shardscope_public_${name} INTERFACE
    $<BUILD_INTERFACE:${CMAKE_CURRENT_SOURCE_DIR}/include> $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>)
endfunction()

shardscope_public_library(engine shardscope_service)
if(SHARDSCOPE_TRAINING)
  shardscope_public_library(training shardscope_training)
endif()
