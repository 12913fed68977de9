# Sets MERGANSER_CUTLASS_INCLUDE to CUTLASS's headers, which only the sm100 tier needs, if there are any.

set(MERGANSER_CUTLASS_DIR "" CACHE PATH
    "A checkout of CUTLASS 4.2, or 4.4 or later, for the sm100 tier (or the environment's variable)")

block(PROPAGATE MERGANSER_CUTLASS_INCLUDE MERGANSER_CUTLASS_VERSION)
  if(MERGANSER_CUTLASS_DIR)
    set(root ${MERGANSER_CUTLASS_DIR})
  elseif(NOT "$ENV{MERGANSER_CUTLASS_DIR}" STREQUAL "")
    set(root $ENV{MERGANSER_CUTLASS_DIR})
  elseif(SKBUILD)
    merganser_locate_package(cutlass_library package)  # from tools/build_backend.py
    set(root ${package}/source)
  else()
    message(STATUS "Merganser leaves out the opt-in sm100 GEMM: set MERGANSER_CUTLASS_DIR to build it")
    return()
  endif()

  cmake_path(ABSOLUTE_PATH root BASE_DIRECTORY ${PROJECT_SOURCE_DIR})
  if(NOT EXISTS ${root}/include/cutlass/version.h)
    message(FATAL_ERROR "MERGANSER_CUTLASS_DIR: '${root}' has no include/cutlass/version.h")
  endif()
  file(STRINGS ${root}/include/cutlass/version.h defines REGEX "^#define CUTLASS_M(AJ|IN)OR ")
  string(REGEX MATCHALL "[0-9]+" numbers "${defines}")
  list(JOIN numbers "." release)
  # Some releases of 4.3 call the driver directly, and the library must load where there is none.
  if(release VERSION_LESS 4.2 OR release VERSION_EQUAL 4.3)
    message(FATAL_ERROR "MERGANSER_CUTLASS_DIR: expected CUTLASS 4.2, or 4.4 or later, got ${release}")
  endif()
  message(STATUS "Merganser uses CUTLASS ${release} from ${root}")
  set(MERGANSER_CUTLASS_INCLUDE ${root}/include)
  set(MERGANSER_CUTLASS_VERSION ${release})
endblock()
