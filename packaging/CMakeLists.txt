# What `cmake --install` installs. Each component becomes one Debian package.

# shardscope_install_copyright(COMPONENT PACKAGE [LIBRARIES...]) also installs Debian's notices of the header-only
# libraries that are compiled in.
function(shardscope_install_copyright component package)
  set(folder ${CMAKE_INSTALL_DATAROOTDIR}/doc/${package})
  file(READ ${PROJECT_SOURCE_DIR}/LICENSE text)
  if(EXISTS ${CMAKE_CURRENT_SOURCE_DIR}/copyright/${component}.txt)
    file(READ copyright/${component}.txt notice)
    string(PREPEND text "${notice}\n")
  endif()
  file(WRITE ${CMAKE_CURRENT_BINARY_DIR}/${package}/copyright "${text}")
  install(FILES ${CMAKE_CURRENT_BINARY_DIR}/${package}/copyright DESTINATION ${folder} COMPONENT ${component})
  foreach(library rapidjson-dev libfmt-dev ${ARGN})
    install(FILES /usr/share/doc/${library}/copyright RENAME copyright.${library} OPTIONAL
      DESTINATION ${folder} COMPONENT ${component})
  endforeach()
endfunction()

# shardscope_install_printed(FILE FOLDER ARGUMENTS...) installs what `shardscope ARGUMENTS` prints.
function(shardscope_install_printed file folder)
  add_custom_command(OUTPUT ${file} COMMAND shardscope ${ARGN} > ${file} DEPENDS shardscope VERBATIM)
  target_sources(shardscope_printed PRIVATE ${CMAKE_CURRENT_BINARY_DIR}/${file})
  install(FILES ${CMAKE_CURRENT_BINARY_DIR}/${file} DESTINATION ${folder} COMPONENT cli)
endfunction()

set(data ${CMAKE_INSTALL_DATAROOTDIR})
set(manual ${data}/doc/shardscope)
add_custom_target(shardscope_printed ALL)
add_dependencies(programs shardscope_printed)

install(TARGETS shardscope COMPONENT cli)
shardscope_install_printed(shardscope.1.gz ${CMAKE_INSTALL_MANDIR}/man1 manual | gzip -9n)
shardscope_install_printed(shardscope.bash ${data}/bash-completion/completions completion bash)
shardscope_install_printed(shardscope.fish ${data}/fish/vendor_completions.d completion fish)
# Debian's zsh looks in the first folder, and every other one in the second.
shardscope_install_printed(_shardscope ${data}/zsh/vendor-completions completion zsh)
install(FILES ${CMAKE_CURRENT_BINARY_DIR}/_shardscope DESTINATION ${data}/zsh/site-functions COMPONENT cli)
install(FILES ../README.md ../CHANGELOG.md ../CONTRIBUTING.md ../LICENSE DESTINATION ${manual} COMPONENT cli)
install(DIRECTORY ../docs ../examples DESTINATION ${manual} COMPONENT cli PATTERN regenerate EXCLUDE)
install(DIRECTORY ../resources/examples ../resources/families DESTINATION ${manual}/resources COMPONENT cli)
shardscope_install_copyright(cli shardscope libcli11-dev libhwy-dev libprotozero-dev)

if(SHARDSCOPE_GUI)
  install(TARGETS shardscope-gui COMPONENT gui)
  install(FILES shardscope.desktop DESTINATION ${data}/applications COMPONENT gui)
  install(FILES ../resources/icon/shardscope.svg DESTINATION ${data}/icons/hicolor/scalable/apps COMPONENT gui)
  install(FILES ../resources/icon/shardscope.png DESTINATION ${data}/icons/hicolor/256x256/apps COMPONENT gui)
  shardscope_install_copyright(gui shardscope-gui)
endif()

if(SHARDSCOPE_TRAINING)
  add_dependencies(programs shardscope_starter shardscope_worker_to_install)
  install(TARGETS shardscope_starter COMPONENT training)
  # engine/runs/folder/installed_worker.h knows this place.
  cmake_path(GET CMAKE_INSTALL_BINDIR PARENT_PATH libexec)
  cmake_path(APPEND libexec libexec/shardscope)
  install(TARGETS shardscope_worker_to_install DESTINATION ${libexec} COMPONENT training)
  shardscope_install_copyright(training shardscope-training libhwy-dev libprotozero-dev)
  file(GLOB licence ${LIBTORCH_ROOT}-${LIBTORCH_VERSION}*.dist-info/licenses/LICENSE)
  foreach(file IN LISTS licence)
    install(FILES ${file} RENAME copyright.pytorch DESTINATION ${data}/doc/shardscope-training COMPONENT training)
  endforeach()
endif()

include(Libraries.cmake)
include(Packages.cmake)
