# Resolves MERGANSER_ARCHS into MERGANSER_GPUS, a list of compute capabilities, and sets up nvcc.

if(MERGANSER_ARCHS STREQUAL "all")
  set(MERGANSER_GPUS 80 90 100 120)
elseif(MERGANSER_ARCHS STREQUAL "none")
  set(MERGANSER_GPUS "")
elseif(MERGANSER_ARCHS STREQUAL "native")
  execute_process(COMMAND nvidia-smi --query-gpu=compute_cap --format=csv,noheader
                  OUTPUT_VARIABLE capabilities ERROR_QUIET)
  string(REGEX MATCHALL "([89]|1[0-9])\\.[0-9]\n" MERGANSER_GPUS "${capabilities}")
  list(TRANSFORM MERGANSER_GPUS REPLACE "[.\n]" "")
  list(REMOVE_DUPLICATES MERGANSER_GPUS)
elseif(MERGANSER_ARCHS MATCHES "^([89]|1[0-9])[0-9]([;, ]+([89]|1[0-9])[0-9])*$")
  string(REGEX MATCHALL "[0-9]+" MERGANSER_GPUS "${MERGANSER_ARCHS}")
else()
  message(FATAL_ERROR "MERGANSER_ARCHS: expected all, native, none or compute capabilities from 80 "
                      "up (such as 80,90), got '${MERGANSER_ARCHS}'")
endif()
message(STATUS "Merganser GPU architectures: [${MERGANSER_GPUS}]")
list(JOIN MERGANSER_GPUS " " listed)
file(WRITE ${PROJECT_BINARY_DIR}/architectures.txt "${listed}\n")  # for tools/check_kernels.py
if(NOT MERGANSER_GPUS)
  return()
endif()

# With no toolkit on the machine, the wheel's build installs nvcc from PyPI (tools/build_backend.py).
find_program(MERGANSER_SYSTEM_NVCC nvcc NO_CMAKE_SYSTEM_PATH NO_CACHE)
if(SKBUILD AND NOT MERGANSER_SYSTEM_NVCC AND NOT DEFINED ENV{CUDACXX})
  merganser_locate_package(nvidia.cu13 CUDAToolkit_ROOT)
  set(CMAKE_CUDA_COMPILER ${CUDAToolkit_ROOT}/bin/nvcc)
  # The wheel has no unversioned name for this, which CMake insists on finding.
  set(CUDA_CUDART ${CUDAToolkit_ROOT}/lib/libcudart.so.13)
  # nvcc looks in lib64, and its wheels install to lib.
  string(APPEND CMAKE_CUDA_FLAGS " -L${CUDAToolkit_ROOT}/lib")
endif()

set(CMAKE_CUDA_ARCHITECTURES OFF)
set(CMAKE_CUDA_STANDARD 20)
set(CMAKE_CUDA_VISIBILITY_PRESET hidden)
enable_language(CUDA)
find_package(CUDAToolkit 13.0 REQUIRED)

# Portable kernels go through the compiler's front end once, and through ptxas once for each card.
list(TRANSFORM MERGANSER_GPUS PREPEND "-gencode=arch=compute_80,code=sm_"
     OUTPUT_VARIABLE MERGANSER_PORTABLE_FLAGS)
if(80 IN_LIST MERGANSER_GPUS)
  list(APPEND MERGANSER_PORTABLE_FLAGS -gencode=arch=compute_80,code=compute_80)
endif()

# Those that overlap with their neighbours in a stream need Hopper's own PTX there.
list(TRANSFORM MERGANSER_PORTABLE_FLAGS REPLACE "compute_80,code=sm_90" "compute_90,code=sm_90"
     OUTPUT_VARIABLE MERGANSER_CHAINED_FLAGS)

# The kernels for Blackwell GeForce cards use nothing that Hopper lacks, so an H100 can test them.
set(MERGANSER_GEFORCE_FLAGS ${MERGANSER_GPUS})
list(FILTER MERGANSER_GEFORCE_FLAGS INCLUDE REGEX "^(90|12[0-9])$")
list(TRANSFORM MERGANSER_GEFORCE_FLAGS PREPEND "-gencode=arch=compute_90,code=sm_")

# One build of the tcgen05 kernel serves every 10.x card.
if(MERGANSER_GPUS MATCHES "(^|;)10[0-9]")
  include(cmake/cutlass.cmake)
endif()

# Compiles `sources` with the flags that follow, and appends the result to `objects`.
function(merganser_add_objects target tier sources)
  add_library(${target} OBJECT ${sources})
  target_link_libraries(${target} PRIVATE merganser_internal)
  # With assertions on, ptxas would serialise wgmma.
  target_compile_options(${target} PRIVATE ${ARGN} -DNDEBUG --expt-relaxed-constexpr --compress-mode=size)
  if(tier MATCHES "^sm(80|120)$")
    target_compile_definitions(${target} PRIVATE MERGANSER_PORTABLE_LIMITS)
  endif()
  if(MERGANSER_BOUNDED_WAITS)
    target_compile_definitions(${target} PRIVATE MERGANSER_BOUNDED_WAITS)
  endif()
  set(objects ${objects} ${target} PARENT_SCOPE)
endfunction()

# Does that for every src/**/<tier>/*.cu.
function(merganser_add_kernels tier)
  file(GLOB_RECURSE sources CONFIGURE_DEPENDS src/*.cu)
  list(FILTER sources INCLUDE REGEX "/${tier}/[^/]+$")
  if(tier STREQUAL "sm80")
    set(chained "")
    foreach(source IN LISTS sources)
      file(STRINGS ${source} include REGEX "^#include .device/dependent_launch")
      if(include)
        list(APPEND chained ${source})
      endif()
    endforeach()
    list(REMOVE_ITEM sources ${chained})
    merganser_add_objects(merganser_sm80_chained sm80 "${chained}" ${MERGANSER_CHAINED_FLAGS})
  endif()
  merganser_add_objects(merganser_${tier} ${tier} "${sources}" ${ARGN})
  string(TOUPPER ${tier} upper)
  target_compile_definitions(merganser_internal INTERFACE MERGANSER_WITH_${upper})
  set(objects ${objects} PARENT_SCOPE)
endfunction()
