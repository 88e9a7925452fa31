# How programs come to load the layer. Its folder is always just below the core's, and never one that the loader searches.
add_library(covey_redirect MODULE redirect.c)
target_link_libraries(covey_redirect PRIVATE dl)
target_compile_definitions(covey_redirect PRIVATE _GNU_SOURCE)
# Its tail call must survive every kind of build.
target_compile_options(covey_redirect PRIVATE
    $<TARGET_PROPERTY:covey_internal,INTERFACE_COMPILE_OPTIONS> -O2 -foptimize-sibling-calls -fno-sanitize=all)
set_target_properties(covey_redirect PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/nccl)
add_dependencies(covey_nccl covey_redirect)
set_target_properties(covey_nccl PROPERTIES INSTALL_RPATH $ORIGIN/..)

if(SKBUILD)
    add_library(covey_nccl_alias MODULE alias.c)
    target_link_libraries(covey_nccl_alias PRIVATE covey_nccl)
    target_link_options(covey_nccl_alias PRIVATE LINKER:--no-as-needed)
    set_target_properties(covey_nccl_alias PROPERTIES OUTPUT_NAME nccl INSTALL_RPATH $ORIGIN)
    install(TARGETS covey_nccl covey_nccl_alias covey_redirect LIBRARY DESTINATION covey/lib/nccl NAMELINK_SKIP)
else()
    install(TARGETS covey_nccl covey_redirect LIBRARY DESTINATION ${CMAKE_INSTALL_LIBDIR}/covey-nccl)
endif()
