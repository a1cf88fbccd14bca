# libturboquant-metal. All but host/runtime.m is portable, and tests/emulator builds it anywhere.
if(TQ_METAL STREQUAL "AUTO")
  set(wanted OFF)
  if(CMAKE_SYSTEM_NAME STREQUAL "Darwin" AND
      (CMAKE_SYSTEM_PROCESSOR STREQUAL "arm64" OR "arm64" IN_LIST CMAKE_OSX_ARCHITECTURES))
    find_library(TQ_METAL_FRAMEWORK Metal)
    set(wanted ${TQ_METAL_FRAMEWORK})
  endif()
elseif(TQ_METAL AND NOT CMAKE_SYSTEM_NAME STREQUAL "Darwin")
  message(FATAL_ERROR "TQ_METAL is ON, but Metal needs macOS")
else()
  set(wanted ${TQ_METAL})
endif()
if(NOT wanted AND NOT TQ_EMULATORS)
  return()
endif()

file(GLOB embedded CONFIGURE_DEPENDS arguments.h kernels/*.metal
  ${PROJECT_SOURCE_DIR}/c/format/*.h ${PROJECT_SOURCE_DIR}/c/gpu/*.h)
add_custom_command(OUTPUT library.metal source.c
  COMMAND ${CMAKE_COMMAND} -DOUTPUT=${CMAKE_CURRENT_BINARY_DIR} -P ${CMAKE_CURRENT_SOURCE_DIR}/embed.cmake
  DEPENDS embed.cmake ${embedded}
  COMMENT "Embedding the Metal kernels")

find_package(Threads REQUIRED)
add_library(turboquant_metal_source STATIC ${CMAKE_CURRENT_BINARY_DIR}/source.c)
tq_set_options(turboquant_metal_source)

# A module that links this compiles the host's sources with its own settings.
add_library(turboquant_metal_host INTERFACE)
target_sources(turboquant_metal_host INTERFACE host/attention.c host/batch.c host/codec.c
  host/heap.c host/memory.c host/module.c host/pages.c host/reach.c host/run.c host/submit.c)
target_include_directories(turboquant_metal_host INTERFACE ${CMAKE_CURRENT_SOURCE_DIR})
target_link_libraries(turboquant_metal_host INTERFACE turboquant_metal_source turboquant_internal
  Threads::Threads)

if(wanted)
  enable_language(OBJC)
  add_library(turboquant-metal MODULE host/runtime.m)
  tq_set_options(turboquant-metal)
  set_target_properties(turboquant-metal PROPERTIES OBJC_VISIBILITY_PRESET hidden)
  # tq_mtl_open_gpu refuses a system older than these calls.
  target_compile_options(turboquant-metal PRIVATE -fobjc-arc -Wno-unguarded-availability-new)
  # Without CoreGraphics, a command-line program gets no default device.
  target_link_libraries(turboquant-metal PRIVATE turboquant_metal_host
    "-framework Metal" "-framework Foundation" "-framework CoreGraphics")
  install(TARGETS turboquant-metal LIBRARY DESTINATION ${CMAKE_INSTALL_LIBDIR})
endif()
