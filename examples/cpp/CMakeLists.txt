# cmake -B build -DCMAKE_PREFIX_PATH="$(merganser info --prefix)" [-DWITH_CUDA=ON]
cmake_minimum_required(VERSION 3.25)
project(recall LANGUAGES CXX)

find_package(merganser REQUIRED)
add_executable(recall recall.cpp)
target_link_libraries(recall PRIVATE merganser::merganser)

# Merganser needs no toolkit. The example does, to allocate memory on a GPU.
option(WITH_CUDA "Let the example run on a GPU" OFF)
if(WITH_CUDA)
  find_package(CUDAToolkit REQUIRED)
  target_link_libraries(recall PRIVATE CUDA::cudart_static)
  target_compile_definitions(recall PRIVATE WITH_CUDA)
endif()
