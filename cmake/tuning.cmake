# The reader of tuning files, and the tables that the library holds.

# The system's nlohmann/json, or else that of the wheel's build requirements, or else a download.
if(NOT CMAKE_CROSSCOMPILING)  # Its folder would bring the host's other headers with it.
  find_package(nlohmann_json 3.11 QUIET)
endif()
if(SKBUILD AND NOT nlohmann_json_FOUND)
  merganser_locate_package(nlohmann_json json_root)
  set(json_include ${json_root}/include)
else()
  if(NOT nlohmann_json_FOUND)
    include(FetchContent)
    FetchContent_Declare(nlohmann_json
      URL https://github.com/nlohmann/json/releases/download/v3.12.0/json.tar.xz EXCLUDE_FROM_ALL)
    FetchContent_MakeAvailable(nlohmann_json)
  endif()
  set(json_include $<TARGET_PROPERTY:nlohmann_json::nlohmann_json,INTERFACE_INCLUDE_DIRECTORIES>)
endif()
set_source_files_properties(src/core/tuning_file.cpp PROPERTIES INCLUDE_DIRECTORIES "${json_include}")

set(shipped_file ${PROJECT_SOURCE_DIR}/src/core/shipped_tuning.json)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${shipped_file})
file(READ ${shipped_file} shipped_text)
file(CONFIGURE OUTPUT generated/shipped_tuning.inc CONTENT [[R"json(@shipped_text@)json"]] @ONLY)
set_source_files_properties(src/core/tuning.cpp PROPERTIES
  INCLUDE_DIRECTORIES ${PROJECT_BINARY_DIR}/generated)
