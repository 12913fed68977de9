# Neither binding links Python or a framework, so one wheel serves every version of them.

set(MERGANSER_TVM_FFI_DIR "" CACHE PATH "In a cross build, the target's tvm_ffi package")
set(tvm_ffi_root ${MERGANSER_TVM_FFI_DIR})
if(NOT tvm_ffi_root)
  merganser_locate_package(tvm_ffi tvm_ffi_root)
endif()
add_library(merganser_tvm_ffi MODULE src/bindings/tvm_ffi.cpp)
target_include_directories(merganser_tvm_ffi SYSTEM PRIVATE ${tvm_ffi_root}/include)
# `import tvm_ffi` has loaded this library by the time the binding needs it.
target_link_libraries(merganser_tvm_ffi PRIVATE ${tvm_ffi_root}/lib/libtvm_ffi.so)

merganser_locate_package(jaxlib jaxlib_root)
add_library(merganser_xla MODULE src/bindings/xla.cpp)
target_include_directories(merganser_xla SYSTEM PRIVATE ${jaxlib_root}/include)

foreach(binding merganser_tvm_ffi merganser_xla)
  target_include_directories(${binding} PRIVATE src)
  target_link_libraries(${binding} PRIVATE merganser)
  install(TARGETS ${binding} DESTINATION lib)
endforeach()
