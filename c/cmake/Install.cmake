# The installed library, and its names for CMake and pkg-config. The wheel is built by the same
# rules, so nothing here depends on where the prefix ends up.
include(CMakePackageConfigHelpers)

install(TARGETS turboquant turboquant_static EXPORT turboquant)
install(DIRECTORY c/include/ TYPE INCLUDE)

set(package_dir ${CMAKE_INSTALL_LIBDIR}/cmake/turboquant)
install(EXPORT turboquant NAMESPACE turboquant:: FILE turboquant-targets.cmake
  DESTINATION ${package_dir})
write_basic_package_version_file(turboquant-config-version.cmake COMPATIBILITY SameMajorVersion)
install(FILES c/cmake/turboquant-config.cmake ${PROJECT_BINARY_DIR}/turboquant-config-version.cmake
  DESTINATION ${package_dir})

file(RELATIVE_PATH lib_to_include ${CMAKE_INSTALL_FULL_LIBDIR} ${CMAKE_INSTALL_FULL_INCLUDEDIR})
set(system_libraries "")
if(UNIX)
  list(TRANSFORM CMAKE_DL_LIBS PREPEND -l OUTPUT_VARIABLE loader_library)
  string(JOIN " " system_libraries -lm -pthread ${loader_library})
endif()
configure_file(c/cmake/turboquant.pc.in turboquant.pc @ONLY)
install(FILES ${PROJECT_BINARY_DIR}/turboquant.pc DESTINATION ${CMAKE_INSTALL_LIBDIR}/pkgconfig)
