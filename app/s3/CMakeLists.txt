# The module that speaks to object stores, with copies of AWS's libraries beside it. See docs/object-stores.md.

find_library(aws_library aws-c-s3 HINTS ${SHARDSCOPE_AWS_PREFIX} ENV SHARDSCOPE_AWS_PREFIX ENV CONDA_PREFIX
  PATH_SUFFIXES lib NO_CACHE)
cmake_path(GET aws_library PARENT_PATH aws_folder)
# Its headers name no version, and older releases cannot send a body without copying it.
if(EXISTS ${aws_folder}/../include/aws/s3/s3_client.h)
  file(STRINGS ${aws_folder}/../include/aws/s3/s3_client.h recent REGEX "aws_byte_cursor request_body")
endif()
if(NOT recent)
  message(STATUS "Building without object stores: aws-c-s3 1.0 or later was not found")
  return()
endif()

add_library(shardscope-s3 MODULE)
shardscope_add_folders(shardscope-s3 .)
shardscope_configure_target(shardscope-s3)
target_include_directories(shardscope-s3 SYSTEM PRIVATE ${aws_folder}/../include)
target_link_libraries(shardscope-s3 PRIVATE fmt::fmt)

# Each library is copied under the name that it is loaded by, and finds the others beside itself.
set(folder ${PROJECT_BINARY_DIR}/lib/shardscope-s3)
if(SKBUILD)
  set(place DESTINATION shardscope/lib)
else()
  set(place DESTINATION lib/shardscope-s3 COMPONENT cli)
endif()
file(MAKE_DIRECTORY ${folder})
execute_process(COMMAND ldd ${aws_library} OUTPUT_VARIABLE loaded COMMAND_ERROR_IS_FATAL ANY)
string(REGEX MATCHALL "lib(aws|s2n|crypto)[^ \t]* =>" names "${loaded}")
list(TRANSFORM names REPLACE " =>" "")
file(GLOB own RELATIVE ${aws_folder} ${aws_library}.*)
list(GET own 0 own)
foreach(name IN LISTS own names)
  file(COPY_FILE ${aws_folder}/${name} ${folder}/${name} ONLY_IF_DIFFERENT)
  target_link_libraries(shardscope-s3 PRIVATE ${folder}/${name})
  install(FILES ${folder}/${name} ${place})
endforeach()
set_target_properties(shardscope-s3 PROPERTIES
  LIBRARY_OUTPUT_DIRECTORY ${folder} INSTALL_RPATH $ORIGIN BUILD_WITH_INSTALL_RPATH ON)
install(TARGETS shardscope-s3 ${place})
install(FILES ${PROJECT_SOURCE_DIR}/packaging/copyright/aws.txt RENAME copyright.aws ${place})
add_dependencies(shardscope shardscope-s3)
# A path that changes at installation is padded with empty entries, which would load libraries from the working folder.
set_target_properties(shardscope PROPERTIES
  INSTALL_RPATH $ORIGIN/../lib/shardscope-s3 BUILD_WITH_INSTALL_RPATH ON INSTALL_RPATH_USE_LINK_PATH ON)
