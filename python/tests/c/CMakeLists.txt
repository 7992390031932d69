cmake_minimum_required(VERSION 3.19)
project(sum C)

foreach(refused 1.0 2.99 3 2.18...<2.20)
  find_package(NCCL ${refused} QUIET CONFIG PATHS ${CMAKE_PREFIX_PATH} NO_DEFAULT_PATH)
  if(NCCL_FOUND)
    message(FATAL_ERROR "NCCL ${NCCL_VERSION} passes for ${refused}")
  endif()
endforeach()

find_package(oxccl 0.1 REQUIRED)
find_package(NCCL 2.18 REQUIRED)
find_package(NCCL 1.0...3 REQUIRED)

add_executable(by_oxccl sum.c)
target_link_libraries(by_oxccl oxccl::oxccl)

add_executable(by_nccl sum.c)
target_link_libraries(by_nccl NCCL::nccl)

add_executable(by_variables sum.c)
target_include_directories(by_variables PRIVATE ${NCCL_INCLUDE_DIRS})
target_link_libraries(by_variables ${NCCL_LIBRARIES})

find_package(rccl 2.20 REQUIRED)
add_executable(by_rccl sum.c)
target_compile_options(by_rccl PRIVATE -include "${rccl_INCLUDE_DIR}/rccl/rccl.h")
target_link_libraries(by_rccl roc::rccl)
