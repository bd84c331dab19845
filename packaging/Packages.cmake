# CPack's Debian packages, one for each component, and its tarball of them all.

set(CPACK_GENERATOR DEB TGZ)
set(CPACK_PACKAGE_NAME shardscope)
set(CPACK_PACKAGE_FILE_NAME shardscope-${PROJECT_VERSION}-linux-${CMAKE_SYSTEM_PROCESSOR})
set(CPACK_PACKAGE_CONTACT "The Shardscope authors")
set(CPACK_PACKAGE_VENDOR Shardscope)
set(CPACK_STRIP_FILES ON)
set(CPACK_DEB_COMPONENT_INSTALL ON)
set(CPACK_DEBIAN_FILE_NAME DEB-DEFAULT)
set(CPACK_DEBIAN_PACKAGE_SECTION science)
set(CPACK_DEBIAN_PACKAGE_SHLIBDEPS ON)
set(CPACK_INSTALL_DEFAULT_DIRECTORY_PERMISSIONS
  OWNER_READ OWNER_WRITE OWNER_EXECUTE GROUP_READ GROUP_EXECUTE WORLD_READ WORLD_EXECUTE)
set(same "(= ${PROJECT_VERSION})")

set(CPACK_DEBIAN_CLI_PACKAGE_NAME shardscope)
set(CPACK_DEBIAN_CLI_DESCRIPTION [[
The command line inspects, verifies, compares, merges and reshapes DeepSpeed,
Megatron, PyTorch and safetensors checkpoints.]])
set(CPACK_DEBIAN_CLI_PACKAGE_SUGGESTS "shardscope-gui, shardscope-training, openmpi-bin")

set(CPACK_DEBIAN_GUI_PACKAGE_NAME shardscope-gui)
set(CPACK_DEBIAN_GUI_DESCRIPTION "The window shows checkpoints and runs, on this machine or through ssh.")
set(CPACK_DEBIAN_GUI_PACKAGE_DEPENDS "shardscope ${same}, qt6-qpa-plugins, fonts-inter, fonts-dejavu-core")
set(CPACK_DEBIAN_GUI_PACKAGE_RECOMMENDS openssh-client)

set(CPACK_DEBIAN_TRAINING_PACKAGE_NAME shardscope-training)
set(CPACK_DEBIAN_TRAINING_DESCRIPTION "\
The worker trains with ZeRO and 1-bit optimizers. It uses the libtorch of
the user's own PyTorch ${LIBTORCH_VERSION}, or says how to install one.")
set(CPACK_DEBIAN_TRAINING_PACKAGE_DEPENDS "shardscope ${same}, openmpi-bin")
set(CPACK_DEBIAN_TRAINING_PACKAGE_RECOMMENDS python3-venv)
# These come with the user's PyTorch, and so must not become dependencies on a system's own CUDA packages.
foreach(library LibTorch::Cpu Cuda::Runtime Cuda::Nccl)
  if(TARGET ${library})
    get_target_property(file ${library} IMPORTED_LOCATION)
    cmake_path(GET file PARENT_PATH folder)
    list(APPEND CPACK_DEBIAN_PACKAGE_SHLIBDEPS_PRIVATE_DIRS ${folder})
  endif()
endforeach()

set(CPACK_DEBIAN_ENGINE_DEV_PACKAGE_NAME libshardscope-dev)
set(CPACK_DEBIAN_ENGINE_DEV_DESCRIPTION "The checkpoint engine as a C++20 library, for find_package(Shardscope).")
set(CPACK_DEBIAN_ENGINE_DEV_PACKAGE_SECTION libdevel)
set(CPACK_DEBIAN_ENGINE_DEV_PACKAGE_DEPENDS
  "libfmt-dev, libhwy-dev, libisal-dev, libre2-dev, libyaml-cpp-dev, zlib1g-dev, pkg-config")

set(CPACK_DEBIAN_TRAINING_DEV_PACKAGE_NAME libshardscope-training-dev)
set(CPACK_DEBIAN_TRAINING_DEV_DESCRIPTION "The training engine as a C++20 library, for any libtorch module.")
set(CPACK_DEBIAN_TRAINING_DEV_PACKAGE_SECTION libdevel)
set(CPACK_DEBIAN_TRAINING_DEV_PACKAGE_DEPENDS "libshardscope-dev ${same}, shardscope-training ${same}, libopenmpi-dev")

set(CPACK_VERBATIM_VARIABLES ON)
include(CPack)
