# Stand-ins for NVIDIA's libraries, which run the GPU engine and its kernels on the CPU. See docs/simulator.md.
set(simulator_directory ${PROJECT_BINARY_DIR}/simulator)

# They stand for code that no sanitizer sees into, and they switch stacks behind its back.
set_directory_properties(PROPERTIES COMPILE_OPTIONS "" LINK_OPTIONS "")

function(add_stand_in name version)
    set(target simulator_${name})
    add_library(${target} SHARED ${ARGN})
    target_link_libraries(${target} PRIVATE covey_internal pthread dl)
    target_compile_options(${target} PRIVATE -O2 -g1 -fcf-protection=none)
    # With a C++ runtime of their own they load into any process, a sanitized C program too.
    target_link_options(${target} PRIVATE -static-libstdc++ -static-libgcc
        LINKER:--exclude-libs,ALL LINKER:-Bsymbolic LINKER:-z,nodelete LINKER:--no-undefined)
    set_target_properties(${target} PROPERTIES
        OUTPUT_NAME ${name} SOVERSION ${version} LIBRARY_OUTPUT_DIRECTORY ${simulator_directory}
        CXX_STANDARD 17 CXX_VISIBILITY_PRESET hidden VISIBILITY_INLINES_HIDDEN ON)
    add_dependencies(simulator ${target})
endfunction()

# The kernel cache does not know the stand-in headers and compiler, so it is emptied when they change.
file(GLOB kernel_inputs CONFIGURE_DEPENDS elf_file.h device/* compiler/*)
add_custom_command(OUTPUT cache.stamp
    COMMAND ${CMAKE_COMMAND} -E rm -rf ${simulator_directory}/cache
    COMMAND ${CMAKE_COMMAND} -E touch cache.stamp
    DEPENDS ${kernel_inputs}
    COMMENT "Emptying the simulator's kernel cache")
add_custom_target(simulator ALL DEPENDS cache.stamp)

add_stand_in(cuda 1
    driver/context.cpp driver/copy.cpp driver/fiber.cpp driver/graph.cpp driver/memory.cpp driver/module.cpp
    driver/multicast.cpp driver/scheduler.cpp driver/stream.cpp driver/virtual_memory.cpp)
add_stand_in(nvidia-ml 1 driver/nvml.cpp)
add_stand_in(nvrtc 13 compiler/nvrtc.cpp compiler/link.cpp compiler/translate.cpp compiler/workshop.cpp)
add_stand_in(nvrtc-builtins 13.0 compiler/nvrtc_builtins.cpp)
add_stand_in(nvJitLink 13 compiler/nvjitlink.cpp compiler/link.cpp compiler/workshop.cpp)
foreach(target simulator_nvrtc simulator_nvJitLink)
    target_compile_definitions(${target} PRIVATE
        SIMULATOR_COMPILER="${CMAKE_CXX_COMPILER}" SIMULATOR_DEVICE_DIRECTORY="${CMAKE_CURRENT_SOURCE_DIR}/device")
endforeach()

file(GLOB users CONFIGURE_DEPENDS ../c/*gpu*.c ../c/simulator_*.c)
foreach(source IN LISTS users)
    get_filename_component(name ${source} NAME_WE)
    add_dependencies(${name} simulator)
endforeach()
