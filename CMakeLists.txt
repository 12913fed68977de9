cmake_minimum_required(VERSION 3.30)

file(STRINGS pyproject.toml version_line REGEX "^version = ")
string(REGEX MATCH "[0-9.]+" version "${version_line}")
project(merganser VERSION ${version} LANGUAGES CXX)

set(MERGANSER_ARCHS "all" CACHE STRING
    "GPUs to build for: all, native (the local cards, if any), none, or a list such as 80;90")
option(MERGANSER_BOUNDED_WAITS "Trap instead of hanging when a kernel's barrier never completes" OFF)
option(MERGANSER_TESTS "Build the C++ tests" OFF)
option(MERGANSER_WERROR "Treat compiler warnings as errors" OFF)

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
set(CMAKE_INSTALL_RPATH "$ORIGIN/../lib")
set(CMAKE_COMPILE_WARNING_AS_ERROR ${MERGANSER_WERROR})
add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra>")
# With a section each, tools/code_keys.py can hash functions and data whatever their order.
add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:-ffunction-sections;-fdata-sections>"
                    "$<$<COMPILE_LANGUAGE:CUDA>:-Xcompiler=-ffunction-sections,-fdata-sections>")

find_program(MERGANSER_CCACHE ccache)
if(MERGANSER_CCACHE AND NOT CMAKE_CXX_COMPILER_LAUNCHER)
  # Without these two, it would cache nothing that has a precompiled header.
  set(CMAKE_CXX_COMPILER_LAUNCHER env CCACHE_SLOPPINESS=pch_defines,time_macros ${MERGANSER_CCACHE})
  set(CMAKE_CUDA_COMPILER_LAUNCHER ${MERGANSER_CCACHE})
endif()

include(cmake/python.cmake)
include(cmake/cuda.cmake)

# A file's folder and suffix decide how it is built. See docs/architecture.md.
file(GLOB_RECURSE host_sources CONFIGURE_DEPENDS src/*.cpp)
list(FILTER host_sources EXCLUDE REGEX "/src/(bindings|demo)/")
if(MERGANSER_GPUS)
  list(FILTER host_sources EXCLUDE REGEX "_absent\\.cpp$")
else()
  list(FILTER host_sources EXCLUDE REGEX "_cuda\\.cpp$")
endif()

# What every source of the project sees. The C++ tests use it to reach internal functions.
add_library(merganser_internal INTERFACE)
target_include_directories(merganser_internal INTERFACE include src)

add_library(merganser_host OBJECT ${host_sources})
target_link_libraries(merganser_host PUBLIC merganser_internal)
target_precompile_headers(merganser_host PRIVATE <algorithm> <array> <cmath> <functional> <map> <memory>
  <numeric> <optional> <ranges> <span> <sstream> <string> <tuple> <variant> <vector>)
list(JOIN MERGANSER_GPUS "," gpu_list)
set_source_files_properties(src/core/build_info.cpp PROPERTIES COMPILE_DEFINITIONS
  "MERGANSER_VERSION=\"${PROJECT_VERSION}\";MERGANSER_COMPILER=\"${CMAKE_CXX_COMPILER_ID} ${CMAKE_CXX_COMPILER_VERSION}\";MERGANSER_CUDA_VERSION=\"${CMAKE_CUDA_COMPILER_VERSION}\";MERGANSER_ARCHITECTURES=${gpu_list};MERGANSER_ARCHITECTURE_NAMES=\"${gpu_list}\"")
include(cmake/tuning.cmake)

set(objects merganser_host)
if(MERGANSER_GPUS)
  target_link_libraries(merganser_internal INTERFACE CUDA::cudart_static)
  merganser_add_kernels(sm80 ${MERGANSER_PORTABLE_FLAGS})
  if(90 IN_LIST MERGANSER_GPUS)
    merganser_add_kernels(sm90 -gencode=arch=compute_90a,code=sm_90a)
  endif()
  if(MERGANSER_CUTLASS_INCLUDE)
    # CUTLASS's host code reads memory through other types than it was written with.
    merganser_add_kernels(sm100 -gencode=arch=compute_100f,code=sm_100f -Xcompiler=-fno-strict-aliasing)
    target_include_directories(merganser_sm100 SYSTEM PRIVATE ${MERGANSER_CUTLASS_INCLUDE})
  endif()
  if(MERGANSER_GEFORCE_FLAGS)
    merganser_add_kernels(sm120 ${MERGANSER_GEFORCE_FLAGS})
  endif()
endif()

find_package(Threads REQUIRED)
add_library(merganser SHARED)
add_library(merganser::merganser ALIAS merganser)
target_link_libraries(merganser PRIVATE ${objects} Threads::Threads)
# The CUDA runtime is linked in and kept private, so the library loads where there is no driver.
target_link_options(merganser PRIVATE "LINKER:--no-undefined,--exclude-libs,ALL")
target_compile_features(merganser PUBLIC cxx_std_20)
target_include_directories(merganser PUBLIC
  $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include> $<INSTALL_INTERFACE:include>)

file(GLOB demo_sources CONFIGURE_DEPENDS src/demo/*.cpp)
add_executable(merganser-demo ${demo_sources})
target_link_libraries(merganser-demo PRIVATE merganser merganser_internal)
install(TARGETS merganser-demo DESTINATION bin)

include(CMakePackageConfigHelpers)
write_basic_package_version_file(merganser-config-version.cmake COMPATIBILITY AnyNewerVersion)
# For those who compile epilogues of their own, with nvcc.
add_library(epilogues INTERFACE)
add_library(merganser::epilogues ALIAS epilogues)
target_link_libraries(epilogues INTERFACE merganser)
target_compile_features(epilogues INTERFACE cuda_std_20)
target_compile_options(epilogues INTERFACE $<$<COMPILE_LANGUAGE:CUDA>:--expt-relaxed-constexpr>)
target_include_directories(epilogues INTERFACE
  $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/src> $<INSTALL_INTERFACE:include/merganser/internal>)
install(DIRECTORY src/core src/device src/gemm DESTINATION include/merganser/internal
        FILES_MATCHING PATTERN *.h PATTERN *.cuh REGEX "/(dense|scaled|grouped|formats|gemv|quantized|loss|sm120)$" EXCLUDE)

install(TARGETS merganser epilogues EXPORT merganser DESTINATION lib)
install(DIRECTORY include/ DESTINATION include)
install(FILES LICENSE NOTICE DESTINATION share/doc/merganser)
install(EXPORT merganser NAMESPACE merganser:: FILE merganser-config.cmake DESTINATION lib/cmake/merganser)
install(FILES ${PROJECT_BINARY_DIR}/merganser-config-version.cmake DESTINATION lib/cmake/merganser)

if(SKBUILD)
  include(cmake/bindings.cmake)
  # `merganser selftest` runs the test suite's own records.
  install(DIRECTORY tests/cases DESTINATION share/selftest FILES_MATCHING PATTERN *.py
          PATTERN __pycache__ EXCLUDE)
endif()
if(SKBUILD_STATE STREQUAL "wheel")
  include(cmake/provenance.cmake)
endif()
if(MERGANSER_TESTS)
  include(cmake/tests.cmake)
endif()
