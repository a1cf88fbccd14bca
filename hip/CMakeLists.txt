include(${CMAKE_CURRENT_LIST_DIR}/../cuda/cmake/Module.cmake)

set(TQ_HIP_ARCHITECTURES "" CACHE STRING "As for CMAKE_HIP_ARCHITECTURES; if empty, the installed cards")

# From RDNA 2 and CDNA 2 on.
set(common gfx90a gfx942 gfx1030 gfx1100 gfx1101 gfx1102 gfx1151 gfx1201)

set(agents "")
if(TQ_HIP)
  find_program(TQ_HIP_ENUMERATOR rocm_agent_enumerator HINTS ENV ROCM_PATH PATHS /opt/rocm
    PATH_SUFFIXES bin)
  mark_as_advanced(TQ_HIP_ENUMERATOR)
  execute_process(COMMAND ${TQ_HIP_ENUMERATOR} OUTPUT_VARIABLE agents ERROR_QUIET)
endif()
string(REGEX MATCHALL "gfx[1-9][0-9a-f][0-9a-f]+" installed "${agents}") # gfx000 is the CPU
list(REMOVE_DUPLICATES installed)

tq_choose_gpu_targets(HIP hipconfig "${installed}" "${common}" CMAKE_HIP_ARCHITECTURES)
if(CMAKE_HIP_ARCHITECTURES)
  set(CMAKE_HIP_PLATFORM amd) # also where nvcc is installed
  enable_language(HIP)
  tq_add_gpu_backend(HIP)
endif()
