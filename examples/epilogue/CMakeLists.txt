# cmake -B build -DCMAKE_PREFIX_PATH="$(merganser info --prefix)"
cmake_minimum_required(VERSION 3.30)
set(CMAKE_CUDA_ARCHITECTURES 80 90a-real CACHE STRING "Tier::sm90 needs 90a")
project(rotary LANGUAGES CXX CUDA)

find_package(merganser REQUIRED)
add_executable(rotary rotary.cu)
target_link_libraries(rotary PRIVATE merganser::epilogues)
