find_path(RAPIDJSON_INCLUDE_DIR rapidjson/reader.h REQUIRED)
find_path(PROTOZERO_INCLUDE_DIR protozero/pbf_reader.hpp REQUIRED)
find_package(ZLIB REQUIRED GLOBAL)
pkg_check_modules(IsaL REQUIRED IMPORTED_TARGET GLOBAL libisal)
pkg_check_modules(Re2 REQUIRED IMPORTED_TARGET GLOBAL re2)
pkg_check_modules(Yaml REQUIRED IMPORTED_TARGET GLOBAL yaml-cpp)

shardscope_library(shardscope_support FOLDERS support PUBLIC fmt::fmt Threads::Threads PkgConfig::Re2
  PRIVATE PkgConfig::Yaml)
target_include_directories(shardscope_support SYSTEM PRIVATE ${RAPIDJSON_INCLUDE_DIR})
configure_file(support/version.cpp.in version.cpp @ONLY)
target_sources(shardscope_support PRIVATE ${CMAKE_CURRENT_BINARY_DIR}/version.cpp)
shardscope_precompile(shardscope_support PRIVATE <algorithm> <chrono> <cmath> <deque> <filesystem> <functional> <map>
  <memory> <mutex> <set> <span> <thread> <unordered_map> <unordered_set> <variant> <fmt/format.h> <re2/re2.h>)

# shardscope_folder(NAME ...) makes the library shardscope_NAME of that folder.
function(shardscope_folder name)
  shardscope_library(shardscope_${name} FOLDERS ${name} HEADERS_OF shardscope_support ${ARGN})
endfunction()

shardscope_folder(storage PUBLIC shardscope_support PRIVATE ${CMAKE_DL_LIBS})
shardscope_folder(messages PUBLIC shardscope_support)
shardscope_folder(shapes PUBLIC shardscope_support PRIVATE shardscope_convert)
shardscope_folder(containers PUBLIC shardscope_shapes shardscope_storage PRIVATE PkgConfig::IsaL ZLIB::ZLIB)
shardscope_folder(layout PUBLIC shardscope_containers)
shardscope_folder(edits PUBLIC shardscope_layout PRIVATE shardscope_statistics_kernels)
shardscope_folder(models PUBLIC shardscope_edits)
shardscope_folder(formats PUBLIC shardscope_messages shardscope_models)
shardscope_folder(conversion PUBLIC shardscope_formats)
shardscope_folder(analysis PUBLIC shardscope_conversion shardscope_statistics_kernels)
shardscope_folder(runs PUBLIC shardscope_analysis PRIVATE PkgConfig::IsaL)
target_include_directories(shardscope_runs SYSTEM PRIVATE ${PROTOZERO_INCLUDE_DIR})
shardscope_folder(service PUBLIC shardscope_runs PRIVATE shardscope_instruction_sets)

# These spend their time in the folders above them, and compile much faster at -O1.
foreach(name messages runs)
  target_compile_options(shardscope_${name} PRIVATE -O1)
endforeach()

file(GLOB families CONFIGURE_DEPENDS RELATIVE ${PROJECT_SOURCE_DIR}/resources ${PROJECT_SOURCE_DIR}/resources/families/*.json)
shardscope_embed(shardscope_models familyFiles ${families})
shardscope_embed(shardscope_runs exampleResources
  examples/zero2.json examples/onebit-adam.json examples/onebit-adam-zero1.json examples/onebit-lamb.json
  examples/zero-one-adam.json examples/llama-zero3.json examples/moe-zero2.json examples/corpus.txt)

shardscope_embed(shardscope_runs startupResources scripts/sitecustomize.py)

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
