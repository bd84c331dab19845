set(installing test_clone test_packages test_portable)
if(SHARDSCOPE_GUI AND SHARDSCOPE_TRAINING)
  shardscope_tests(packaging PROGRAMS programs)
  set_tests_properties(${installing} PROPERTIES LABELS cluster COST 50)
  # The clone is built as this folder was, so that ccache has all of it.
  set(preset $<IF:$<BOOL:${SHARDSCOPE_WERROR}>,strict,default>)
  set_property(TEST ${installing} APPEND PROPERTY
    ENVIRONMENT SHARDSCOPE_PRESET=${preset} SHARDSCOPE_TORCH_PYTHON=${SHARDSCOPE_TORCH_PYTHON}
    SHARDSCOPE_PYTHON=${SHARDSCOPE_PYTHON})
  # This is long enough for a clone whose sources differ from the working tree's, and so are compiled.
  set_tests_properties(test_clone PROPERTIES TIMEOUT 2400)
  set_property(TEST test_clone APPEND PROPERTY ENVIRONMENT QTEST_FUNCTION_TIMEOUT=2400000)
else()
  shardscope_tests(packaging EXCEPT ${installing} PROGRAMS programs)
endif()
