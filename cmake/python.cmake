# Sets `result` to the folder of an installed Python package, without importing it.
function(merganser_locate_package package result)
  find_package(Python 3.11 REQUIRED COMPONENTS Interpreter)
  execute_process(
    COMMAND ${Python_EXECUTABLE} -c
            "import importlib.util as u; print(next(iter(u.find_spec('${package}').submodule_search_locations)))"
    OUTPUT_VARIABLE folder OUTPUT_STRIP_TRAILING_WHITESPACE RESULT_VARIABLE failed ERROR_QUIET)
  if(failed)
    message(FATAL_ERROR "The build needs the Python package ${package} in ${Python_EXECUTABLE}")
  endif()
  set(${result} ${folder} PARENT_SCOPE)
endfunction()
