# Builds the smallest source of a GPU module, to see whether the toolchain can. See ../Module.cmake.
cmake_minimum_required(VERSION 3.21)
set(CMAKE_HIP_PLATFORM amd)
project(trial LANGUAGES ${LANGUAGE})
include(../Module.cmake)

set(oldest_CUDA 11.8)
set(oldest_HIP 17) # the clang of ROCm 6.0
if(CMAKE_${LANGUAGE}_COMPILER_VERSION VERSION_LESS oldest_${LANGUAGE})
  message(FATAL_ERROR "${CMAKE_${LANGUAGE}_COMPILER} is older than ${oldest_${LANGUAGE}}")
endif()
tq_add_gpu_library(trial ${LANGUAGE} ${tq_gpu_folder}/host/module.cu)
