include(${CMAKE_CURRENT_LIST_DIR}/cmake/Module.cmake)

set(TQ_CUDA_ARCHITECTURES "$ENV{CUDAARCHS}" CACHE STRING
  "As for CMAKE_CUDA_ARCHITECTURES; if empty, the installed cards")

# sm_80's code also runs on sm_86 and sm_89, and the driver compiles sm_90's PTX for later GPUs.
# 90a has Hopper's own instructions.
set(common 75-real 80-real 90a-real 90-virtual)

# The targets of the installed cards from Turing on. One that is newer than nvcc gets PTX.
function(tq_installed_cuda_targets result)
  execute_process(COMMAND nvidia-smi --query-gpu=compute_cap --format=csv,noheader
    OUTPUT_VARIABLE listed RESULT_VARIABLE failed ERROR_QUIET)
  if(failed)
    return()
  endif()
  execute_process(COMMAND ${CMAKE_CUDA_COMPILER} --list-gpu-code OUTPUT_VARIABLE known ERROR_QUIET)
  string(REGEX MATCHALL "[0-9]+\\.[0-9]" cards "${listed}")
  string(REPLACE "." "" cards "${cards}")
  set(targets "")
  foreach(card IN LISTS cards)
    if(card EQUAL 90)
      list(APPEND targets 90a-real)
    elseif(card GREATER 90 AND NOT known MATCHES "sm_${card}")
      list(APPEND targets 90-virtual)
    elseif(card GREATER_EQUAL 75)
      list(APPEND targets ${card}-real)
    endif()
  endforeach()
  list(REMOVE_DUPLICATES targets)
  set(${result} ${targets} PARENT_SCOPE)
endfunction()

# The toolkit's installer leaves nvcc off the PATH.
find_program(TQ_CUDA_PROGRAM NAMES $ENV{CUDACXX} nvcc PATHS ENV CUDA_HOME /usr/local/cuda
  PATH_SUFFIXES bin)
if(TQ_CUDA_PROGRAM AND NOT CMAKE_CUDA_COMPILER)
  set(CMAKE_CUDA_COMPILER ${TQ_CUDA_PROGRAM})
endif()

set(installed "")
if(TQ_CUDA)
  tq_installed_cuda_targets(installed)
endif()
tq_choose_gpu_targets(CUDA nvcc "${installed}" "${common}" CMAKE_CUDA_ARCHITECTURES)
if(CMAKE_CUDA_ARCHITECTURES)
  set(CMAKE_CUDA_RUNTIME_LIBRARY Static) # so that the module needs only the driver
  enable_language(CUDA)
  tq_add_gpu_backend(CUDA)
endif()
