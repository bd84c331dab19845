shardscope_configure_target(tensor_norms app)

shardscope_library(shardscope_shell_steps LAYER app SOURCES shell_steps.cpp PUBLIC shardscope_testing)
shardscope_test(test_self_description SOURCES test_self_description.cpp LIBRARIES shardscope_shell_steps
  PROGRAMS programs)

if(SHARDSCOPE_GUI AND SHARDSCOPE_TRAINING)
  # The clone is built as this folder was, so that ccache has all of it.
  set(preset $<IF:$<BOOL:${SHARDSCOPE_WERROR}>,strict,default>)
  foreach(name test_clone test_packages test_portable)
    shardscope_test(${name} SOURCES ${name}.cpp LIBRARIES shardscope_shell_steps PROGRAMS programs LABELS cluster)
    set_tests_properties(${name} PROPERTIES SKIP_RETURN_CODE 77)
    set_property(TEST ${name} APPEND PROPERTY ENVIRONMENT
      SHARDSCOPE_PRESET=${preset} SHARDSCOPE_TORCH_PYTHON=${SHARDSCOPE_TORCH_PYTHON})
  endforeach()
  # Long enough for a clone whose sources differ from the working tree's, and so are compiled.
  set_tests_properties(test_clone PROPERTIES TIMEOUT 2400)
endif()
