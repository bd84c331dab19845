shardscope_tests(test_self_description.cpp PROGRAMS programs)

if(SHARDSCOPE_GUI AND SHARDSCOPE_TRAINING)
  shardscope_tests(test_clone.cpp test_packages.cpp test_portable.cpp PROGRAMS programs LABELS cluster)
  # The clone is built as this folder was, so that ccache has all of it.
  set(preset $<IF:$<BOOL:${SHARDSCOPE_WERROR}>,strict,default>)
  set_property(TEST test_clone test_packages test_portable APPEND PROPERTY
    ENVIRONMENT SHARDSCOPE_PRESET=${preset} SHARDSCOPE_TORCH_PYTHON=${SHARDSCOPE_TORCH_PYTHON})
  # This is long enough for a clone whose sources differ from the working tree's, and so are compiled.
  set_tests_properties(test_clone PROPERTIES TIMEOUT 2400)
endif()
