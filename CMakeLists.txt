cmake_minimum_required(VERSION 3.21)

file(STRINGS c/include/turboquant.h version_lines REGEX "^#define TQ_(VERSION_[A-Z]+|ABI_VERSION) ")
foreach(line IN LISTS version_lines)
  string(REGEX MATCH "(TQ_[A-Z_]+) ([0-9]+)" _ "${line}")
  set(${CMAKE_MATCH_1} ${CMAKE_MATCH_2})
endforeach()

include(c/cmake/Compiler.cmake)
tq_choose_compiler()
project(turboquant
  VERSION ${TQ_VERSION_MAJOR}.${TQ_VERSION_MINOR}.${TQ_VERSION_PATCH}
  DESCRIPTION "KV caches at 3 or 4 bits a value, with attention on the compressed blocks"
  LANGUAGES C)
tq_check_compiler()

option(TQ_TOOLS "Build tq_validate, tq_bench and the examples" ${PROJECT_IS_TOP_LEVEL})
option(TQ_TESTS "Build tq_test" ${PROJECT_IS_TOP_LEVEL})
option(TQ_EMULATORS "Build the GPU kernels for the SIMT emulator, for tests" OFF)
option(TQ_WERROR "Treat compiler warnings as errors" OFF)
set(TQ_SANITIZE "" CACHE STRING "Sanitizers, as for -fsanitize=")
set(TQ_CUDA AUTO CACHE STRING "Build the CUDA module: ON, OFF or AUTO")
set(TQ_HIP AUTO CACHE STRING "Build the HIP module: ON, OFF or AUTO")
set(TQ_METAL AUTO CACHE STRING "Build the Metal module: ON, OFF or AUTO")

if(PROJECT_IS_TOP_LEVEL)
  if(NOT CMAKE_BUILD_TYPE AND NOT CMAKE_CONFIGURATION_TYPES)
    set(CMAKE_BUILD_TYPE Release CACHE STRING "Build type" FORCE)
  endif()
  # The build tree has the shape of an installation, so Python can run from either.
  set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)
  set(CMAKE_LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/lib)
  set(CMAKE_ARCHIVE_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/lib)
  file(GLOB_RECURSE headers RELATIVE ${PROJECT_SOURCE_DIR}/c CONFIGURE_DEPENDS c/include/*.h)
  foreach(header IN LISTS headers)
    configure_file(c/${header} ${header} COPYONLY)
  endforeach()
  set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
endif()

include(GNUInstallDirs)
include(c/cmake/Options.cmake)

add_subdirectory(c)
include(c/cmake/Install.cmake)

add_subdirectory(cuda)
add_subdirectory(hip)
add_subdirectory(metal)
if(UNIX AND PROJECT_IS_TOP_LEVEL)
  add_subdirectory(c/engines/llama)
endif()

if(TQ_TOOLS)
  add_subdirectory(tools)
endif()
if(TQ_TESTS)
  enable_testing()
  add_subdirectory(tests/c)
endif()
if(TQ_EMULATORS)
  enable_testing()
  add_subdirectory(tests/emulator)
endif()
