# A libnccl.so.2 over the public headers. It lies in a folder of its own, so that only a program that asks finds it.
file(GLOB sources CONFIGURE_DEPENDS *.c)
add_library(covey_nccl SHARED ${sources})
target_link_libraries(covey_nccl PRIVATE covey pthread dl m)
target_compile_definitions(covey_nccl PRIVATE _GNU_SOURCE)
target_compile_options(covey_nccl PRIVATE $<TARGET_PROPERTY:covey_internal,INTERFACE_COMPILE_OPTIONS>)

# nodelete, because a background thread may outlive a dlclose.
set(map ${CMAKE_CURRENT_SOURCE_DIR}/exports.map)
target_link_options(covey_nccl PRIVATE LINKER:--version-script=${map} LINKER:-Bsymbolic LINKER:-z,nodelete)
set_target_properties(covey_nccl PROPERTIES
    OUTPUT_NAME nccl SOVERSION 2 LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/nccl LINK_DEPENDS ${map})

add_subdirectory(loader)
