include(FetchContent)
set(INSTALL_GTEST OFF)
FetchContent_Declare(googletest
  URL https://github.com/google/googletest/archive/refs/tags/v1.15.2.tar.gz
  EXCLUDE_FROM_ALL FIND_PACKAGE_ARGS NAMES GTest)
FetchContent_MakeAvailable(googletest)

# Linked from the library's objects, so that internal functions can be tested too.
file(GLOB test_sources CONFIGURE_DEPENDS tests/cpp/*.cpp)
add_executable(merganser-tests ${test_sources})
target_link_libraries(merganser-tests PRIVATE ${objects} Threads::Threads GTest::gtest_main GTest::gmock)
