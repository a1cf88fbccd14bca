find_package(Threads REQUIRED)

# The internal headers, for modules, tools and tests.
add_library(turboquant_internal INTERFACE)
target_include_directories(turboquant_internal INTERFACE . include)

# The library's code is compiled once, for both the shared and the static library.
function(tq_add_objects name)
  add_library(${name} OBJECT ${ARGN})
  target_link_libraries(${name} PRIVATE turboquant_internal)
  target_compile_definitions(${name} PRIVATE TQ_BUILDING_SHARED)
  tq_set_options(${name})
  # Lets loops with conditions vectorize. The library computes with traps masked.
  target_compile_options(${name} PRIVATE -fno-trapping-math)
  target_sources(turboquant PRIVATE $<TARGET_OBJECTS:${name}>)
  target_sources(turboquant_static PRIVATE $<TARGET_OBJECTS:${name}>)
endfunction()

add_library(turboquant SHARED)
add_library(turboquant_static STATIC)
foreach(library turboquant turboquant_static)
  add_library(turboquant::${library} ALIAS ${library})
  tq_set_options(${library})
  set_target_properties(${library} PROPERTIES OUTPUT_NAME turboquant LINKER_LANGUAGE C)
  target_include_directories(${library} INTERFACE
    $<BUILD_INTERFACE:${CMAKE_CURRENT_SOURCE_DIR}/include>
    $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>)
  target_link_libraries(${library} PRIVATE Threads::Threads ${CMAKE_DL_LIBS} $<$<BOOL:${UNIX}>:m>)
endforeach()
set_target_properties(turboquant PROPERTIES
  VERSION ${TQ_ABI_VERSION}.${TQ_VERSION_MINOR}.${TQ_VERSION_PATCH} SOVERSION ${TQ_ABI_VERSION})

tq_add_objects(turboquant_objects
  api/attention.c api/backends.c api/buffer.c api/checks.c api/codec.c api/context.c api/create.c
  api/faults.c api/formats.c api/guard.c api/guarded_pages.c api/pages.c api/profiles.c
  api/reseal.c api/rotations.c api/rows.c api/self_test.c api/version.c
  files/crc32.c files/file.c
  layer/choices.c layer/options.c layer/setup.c layer/values.c
  legacy/row_pages.c
  paged/calls.c paged/layer.c
  format/energies.c format/rotation.c
  platform/features.c platform/pool.c platform/slabs.c
  platform/$<IF:$<BOOL:${WIN32}>,windows,posix>.c
  platform/files_$<IF:$<BOOL:${WIN32}>,windows,posix>.c)

add_subdirectory(cpu)
add_subdirectory(cache)
add_subdirectory(profile)
