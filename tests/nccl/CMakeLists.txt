# Each file is one program, and one test of the same name. They link the shared core, as the layer does.
file(GLOB sources CONFIGURE_DEPENDS *.c)
foreach(source IN LISTS sources)
    get_filename_component(name ${source} NAME_WE)
    add_executable(${name} ${source})
    target_link_libraries(${name} PRIVATE covey_internal covey_nccl covey ${system_libraries})
    if(TARGET simulator)
        add_dependencies(${name} simulator)
    endif()
    add_test(NAME ${name} COMMAND ${name})
    set_tests_properties(${name} PROPERTIES TIMEOUT 300 SKIP_RETURN_CODE 77 LABELS "c;nccl")
endforeach()

add_subdirectory(plugin)

add_dependencies(nccl_settings nccl-net-socket12)
target_compile_definitions(nccl_settings PRIVATE NET_PLUGIN="$<TARGET_FILE:nccl-net-socket12>")

# It needs a first call to stay in progress until the peer has made its own, which is certain only on a shared GPU.
set_tests_properties(nccl_groups PROPERTIES ENVIRONMENT SIMULATOR_GPUS=1)
