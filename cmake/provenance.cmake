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

# The keys of the validation record, from the object files.
find_package(Python 3.11 REQUIRED COMPONENTS Interpreter)
set(hashed_targets ${objects} merganser_tvm_ffi merganser_xla)
list(TRANSFORM hashed_targets REPLACE ".+" "$<TARGET_OBJECTS:\\0>" OUTPUT_VARIABLE hashed_objects)
add_custom_command(OUTPUT code_keys.json
  COMMAND Python::Interpreter -B ${PROJECT_SOURCE_DIR}/tools/code_keys.py code_keys.json "${hashed_objects}"
  DEPENDS ${hashed_targets} ${hashed_objects} tools/code_keys.py tools/elf.py tools/families.py
  COMMAND_EXPAND_LISTS VERBATIM)
add_custom_target(merganser_code_keys ALL DEPENDS code_keys.json)
install(FILES ${PROJECT_BINARY_DIR}/code_keys.json DESTINATION share)
