# add_subdirectory() on this folder gives the target kiln to link to.
cmake_minimum_required(VERSION 3.16)
project(kiln C)

find_package(Threads REQUIRED)
file(GLOB kernels CONFIGURE_DEPENDS "${CMAKE_CURRENT_SOURCE_DIR}/kiln_kernels_*.o")
add_library(kiln kiln.c kiln_cpu.c kiln_files.c kiln_memory.c kiln_model.c kiln_queue.c kiln_state.c kiln_threads.c
            ${kernels})
set_target_properties(kiln PROPERTIES C_STANDARD 11 C_STANDARD_REQUIRED ON POSITION_INDEPENDENT_CODE ON)
# Programs may include the header with or without its folder.
target_include_directories(kiln INTERFACE "${CMAKE_CURRENT_SOURCE_DIR}" "${CMAKE_CURRENT_SOURCE_DIR}/..")
target_link_libraries(kiln PRIVATE Threads::Threads m)
