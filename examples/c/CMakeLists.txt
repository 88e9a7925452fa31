# Builds the examples against an installed Covey, or as part of Covey's own build.
cmake_minimum_required(VERSION 3.20)
project(covey_examples LANGUAGES C)

if(NOT TARGET covey::covey)
    find_package(covey 0.1 REQUIRED)
endif()

foreach(name all_reduce ring one_thread)
    add_executable(example_${name} ${name}.c)
    target_link_libraries(example_${name} PRIVATE covey::covey) # or covey::static
endforeach()
