# The package is plain Python, and has the command line in its folder bin/.

if(NOT SKBUILD)
  # These links make it importable with PYTHONPATH=build/python.
  set(package ${PROJECT_BINARY_DIR}/python/shardscope)
  file(GLOB_RECURSE modules CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR}/shardscope
    shardscope/*.py shardscope/py.typed)
  file(REMOVE_RECURSE ${package})
  file(MAKE_DIRECTORY ${package}/bin ${package}/_watch)
  foreach(module IN LISTS modules)
    file(CREATE_LINK ${CMAKE_CURRENT_SOURCE_DIR}/shardscope/${module} ${package}/${module} SYMBOLIC)
  endforeach()
  file(CREATE_LINK ../../../bin/shardscope ${package}/bin/shardscope SYMBOLIC)
  return()
endif()

# A wheel brings along every library but the system's C and C++ runtime, so that it installs without root.
set_target_properties(shardscope PROPERTIES INSTALL_RPATH "$ORIGIN/../lib")
install(TARGETS shardscope RUNTIME_DEPENDENCY_SET libraries DESTINATION shardscope/bin)
install(RUNTIME_DEPENDENCY_SET libraries DESTINATION shardscope/lib
  PRE_EXCLUDE_REGEXES "^ld-linux" "^lib(c|m|dl|rt|pthread|gcc_s|stdc\\+\\+|z)\\.so")
foreach(library libcli11-dev libfmt-dev libhwy-dev libisal-dev libmimalloc-dev libprotozero-dev libre2-dev libyaml-cpp-dev
  rapidjson-dev)
  install(FILES /usr/share/doc/${library}/copyright RENAME copyright.${library} OPTIONAL DESTINATION shardscope/lib)
endforeach()
