# The shim between one minor version of TensorFlow and libtfwire.
#
#   -DTENSORFLOW_DIR=   the folder of the installed tensorflow package; default: what ./configure found
#   -DTFWIRE_LIBRARY=   libtfwire; default: the one from `make install`, on CMAKE_PREFIX_PATH
cmake_minimum_required(VERSION 3.18)
project(tfwire_shim LANGUAGES CXX)

set(TENSORFLOW_DIR "" CACHE PATH "The folder of the tensorflow package")
find_library(TFWIRE_LIBRARY tfwire REQUIRED)
option(TFWIRE_WERROR "Treat warnings as errors" OFF)

set(saved "${CMAKE_CURRENT_SOURCE_DIR}/../../.cargo/config.toml")
if(NOT TENSORFLOW_DIR)
  set(TENSORFLOW_DIR "$ENV{TENSORFLOW_DIR}")
endif()
if(NOT TENSORFLOW_DIR AND EXISTS "${saved}")
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS "${saved}")
  file(READ "${saved}" text)
  if(text MATCHES "\n *TENSORFLOW_DIR *= *\"([^\"]*)\"")
    set(TENSORFLOW_DIR "${CMAKE_MATCH_1}")
  endif()
endif()
if(NOT TENSORFLOW_DIR)
  message(FATAL_ERROR "No TensorFlow is chosen: run ./configure, or set TENSORFLOW_DIR")
endif()
message(STATUS "TensorFlow: ${TENSORFLOW_DIR}")

set(headers "${TENSORFLOW_DIR}/include")
if(NOT EXISTS "${headers}/tensorflow/core/distributed_runtime/rpc/grpc_server_lib.h")
  message(FATAL_ERROR "TENSORFLOW_DIR (${TENSORFLOW_DIR}) has no headers of TensorFlow's distributed runtime")
endif()

file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.cc)
add_library(tfwire_shim MODULE ${sources})
set_target_properties(tfwire_shim PROPERTIES
  PREFIX ""
  CXX_STANDARD 17
  CXX_STANDARD_REQUIRED ON
  CXX_EXTENSIONS OFF
  # TensorFlow's headers cost about a minute for each translation unit.
  UNITY_BUILD ON
  UNITY_BUILD_BATCH_SIZE 0
  # The libraries are loaded before the shim is, so one binary serves every environment.
  SKIP_BUILD_RPATH ON
)

# These must be as TensorFlow was built: they change the layout of its classes.
target_compile_definitions(tfwire_shim PRIVATE NDEBUG _GLIBCXX_USE_CXX11_ABI=1 EIGEN_MAX_ALIGN_BYTES=64)
# The verbose logging in TensorFlow's headers calls parts of Abseil that some wheels do not export.
target_compile_definitions(tfwire_shim PRIVATE ABSL_MAX_VLOG_VERBOSITY=0)
target_compile_options(tfwire_shim PRIVATE -O2 -Wall -Wextra $<$<BOOL:${TFWIRE_WERROR}>:-Werror>)
target_include_directories(tfwire_shim PRIVATE . ../include)
target_include_directories(tfwire_shim SYSTEM PRIVATE
  "${headers}"
  "${headers}/external/farmhash_archive/src"
  "${headers}/external/highwayhash"
  "${headers}/external/grpc/include"                 # 2.22
  "${headers}/external/com_github_grpc_grpc/include" # 2.21
)
target_link_libraries(tfwire_shim PRIVATE
  "${TFWIRE_LIBRARY}"
  "${TENSORFLOW_DIR}/libtensorflow_cc.so.2"
  "${TENSORFLOW_DIR}/libtensorflow_framework.so.2"
)
target_link_options(tfwire_shim PRIVATE LINKER:-z,defs)
