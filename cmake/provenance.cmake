# What only CMake knows of a wheel's PROVENANCE.json. tools/provenance.py adds the rest.

list(TRANSFORM MERGANSER_GPUS REPLACE ".+" "\"\\0\"" OUTPUT_VARIABLE quoted_gpus)
list(JOIN quoted_gpus ", " quoted_gpus)
file(CONFIGURE OUTPUT PROVENANCE.json CONTENT [[{
  "version": "${PROJECT_VERSION}",
  "processor": "${CMAKE_SYSTEM_PROCESSOR}",
  "architectures": [${quoted_gpus}],
  "toolchain": {
    "compiler": "${CMAKE_CXX_COMPILER_ID} ${CMAKE_CXX_COMPILER_VERSION}",
    "nvcc": "${CMAKE_CUDA_COMPILER_VERSION}",
    "cutlass": "${MERGANSER_CUTLASS_VERSION}",
    "cmake": "${CMAKE_VERSION}",
    "build type": "${CMAKE_BUILD_TYPE}"
  }
}]])
install(FILES ${PROJECT_BINARY_DIR}/PROVENANCE.json DESTINATION .)
