# The package has the command line in its folder bin/. A build with training adds the engine for PyTorch.

set(native ${PROJECT_BINARY_DIR}/app/python)
if(TARGET shardscope_native)
  add_dependencies(programs shardscope_native shardscope_native_to_install)
endif()

if(NOT SKBUILD)
  # These links make it importable with PYTHONPATH=build/python.
  set(package ${PROJECT_BINARY_DIR}/python/shardscope)
  file(GLOB_RECURSE modules CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR}/shardscope
    shardscope/*.py shardscope/py.typed)
  file(REMOVE_RECURSE ${package})
  file(MAKE_DIRECTORY ${package}/bin ${package}/_watch ${package}/torch)
  foreach(module IN LISTS modules)
    file(CREATE_LINK ${CMAKE_CURRENT_SOURCE_DIR}/shardscope/${module} ${package}/${module} SYMBOLIC)
  endforeach()
  file(CREATE_LINK ../../../bin/shardscope ${package}/bin/shardscope SYMBOLIC)
  if(TARGET shardscope_native)
    file(CREATE_LINK ${native}/_torch_release.py ${package}/_torch_release.py SYMBOLIC)
    file(CREATE_LINK ${native}/${SHARDSCOPE_NATIVE_MODULE} ${package}/torch/${SHARDSCOPE_NATIVE_MODULE} SYMBOLIC)
    # engine/runs/launchers/python_worker.cpp knows this place.
    cmake_path(GET CMAKE_INSTALL_BINDIR PARENT_PATH package)
    cmake_path(APPEND package libexec/shardscope/python/shardscope)
    install(DIRECTORY shardscope/ DESTINATION ${package} COMPONENT training PATTERN __pycache__ EXCLUDE)
    install(FILES ${native}/_torch_release.py DESTINATION ${package} COMPONENT training)
    install(TARGETS shardscope_native_to_install DESTINATION ${package}/torch COMPONENT training)
  endif()
  return()
endif()

# A wheel brings along every library but the system's C and C++ runtime, so that it installs without root.
set_target_properties(shardscope PROPERTIES INSTALL_RPATH "$ORIGIN/../lib")
install(TARGETS shardscope RUNTIME_DEPENDENCY_SET libraries DESTINATION shardscope/bin)
if(SHARDSCOPE_TRAINING)
  if(NOT TARGET shardscope_native)
    message(FATAL_ERROR "shardscope.torch needs Python's headers; on Debian they are in python3-dev.")
  endif()
  # The engine uses the same libraries, besides PyTorch's and the system's MPI.
  set_target_properties(shardscope_native_to_install PROPERTIES INSTALL_RPATH "$ORIGIN/../lib")
  install(TARGETS shardscope_native_to_install DESTINATION shardscope/torch COMPONENT Unspecified)
  install(FILES ${native}/_torch_release.py DESTINATION shardscope)
endif()
install(RUNTIME_DEPENDENCY_SET libraries DESTINATION shardscope/lib
  PRE_EXCLUDE_REGEXES "^ld-linux" "^lib(c|m|dl|rt|pthread|gcc_s|stdc\\+\\+|z)\\.so")
foreach(library libcli11-dev libfmt-dev libhwy-dev libisal-dev libmimalloc-dev libprotozero-dev libre2-dev libyaml-cpp-dev
  rapidjson-dev)
  install(FILES /usr/share/doc/${library}/copyright RENAME copyright.${library} OPTIONAL DESTINATION shardscope/lib)
endforeach()
