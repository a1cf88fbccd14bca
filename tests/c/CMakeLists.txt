if(NOT TQ_TOOLS)
  message(FATAL_ERROR "The tests need the tools: set TQ_TOOLS=ON, or TQ_TESTS=OFF")
endif()

add_test(NAME tq_validate COMMAND tq_validate)
add_subdirectory(../kernels kernels)

# Fenced buffers and fork() are POSIX.
if(UNIX)
  find_package(Threads REQUIRED)
  add_executable(tq_test
    decoding.c fenced.c ledger.c main.c workload.c
    test_arguments.c test_bounds.c test_cache.c test_callbacks.c test_environment.c
    test_ladders.c test_offsets.c test_phases.c test_profiles.c test_served.c test_threads.c
    test_resealing.c test_values.c)
  target_link_libraries(tq_test PRIVATE tq_support turboquant_internal Threads::Threads)
  tq_set_options(tq_test)
  add_test(NAME tq_test COMMAND tq_test)
endif()

# Elsewhere malloc takes the place of slabs.
if(CMAKE_SYSTEM_NAME STREQUAL Linux AND NOT TQ_SANITIZE)
  add_executable(slabs_test slabs_test.c)
  target_link_libraries(slabs_test PRIVATE tq_support turboquant_static turboquant_internal)
  tq_set_options(slabs_test)
  add_test(NAME slabs_test COMMAND slabs_test)
endif()

if(TQ_SANITIZE MATCHES "fuzzer-no-link")
  add_subdirectory(../fuzz fuzz)
endif()
