# The harness needs no toolkit and no peer to build: it loads them when it runs.
file(GLOB harness_sources CONFIGURE_DEPENDS *.c)
add_executable(covey-bench-harness ${harness_sources})
target_compile_definitions(covey-bench-harness PRIVATE _GNU_SOURCE)
target_compile_options(covey-bench-harness PRIVATE -Wall -Wextra $<$<BOOL:${COVEY_WERROR}>:-Werror>)
target_link_libraries(covey-bench-harness PRIVATE covey dl)

if(SKBUILD)
    set_target_properties(covey-bench-harness PROPERTIES INSTALL_RPATH $ORIGIN/../lib)
    install(TARGETS covey-bench-harness RUNTIME DESTINATION covey/bin)
elseif(COVEY_PYTHON)
    set_target_properties(covey-bench-harness PROPERTIES
        RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/python/covey/bin)
endif()
