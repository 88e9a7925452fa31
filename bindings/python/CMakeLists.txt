find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)

file(GLOB extension_sources CONFIGURE_DEPENDS extension/*)
add_custom_command(OUTPUT _core.c
    COMMAND Python::Interpreter -m cython --module-name covey._core
        ${CMAKE_CURRENT_SOURCE_DIR}/extension/_core.pyx -o _core.c
    DEPENDS ${extension_sources}
    COMMENT "Translating the Python extension"
    VERBATIM)
add_custom_target(covey_python_source DEPENDS _core.c) # so that it need not wait for the core

Python_add_library(covey_python MODULE WITH_SOABI ${CMAKE_CURRENT_BINARY_DIR}/_core.c)
add_dependencies(covey_python covey_python_source)
target_include_directories(covey_python PRIVATE extension include)
target_link_libraries(covey_python PRIVATE covey ${CMAKE_DL_LIBS})
# More optimisation, or debug information, would only slow the build.
target_compile_options(covey_python PRIVATE -O2 -g0 -Werror=implicit-function-declaration)
set_target_properties(covey_python PROPERTIES
    OUTPUT_NAME _core C_EXTENSIONS ON C_VISIBILITY_PRESET hidden INSTALL_RPATH $ORIGIN/lib)

# XLA's handlers, which covey.jax loads. Building them needs neither JAX nor Python.
file(GLOB xla_sources CONFIGURE_DEPENDS xla/*.c)
add_library(covey_xla MODULE ${xla_sources})
target_compile_definitions(covey_xla PRIVATE _GNU_SOURCE)
target_compile_options(covey_xla PRIVATE -Wall -Wextra -Wshadow $<$<BOOL:${COVEY_WERROR}>:-Werror>)
target_link_libraries(covey_xla PRIVATE covey pthread)
set_target_properties(covey_xla PROPERTIES C_VISIBILITY_PRESET hidden INSTALL_RPATH $ORIGIN)
add_dependencies(covey_python covey_xla covey_nccl)

file(GLOB headers CONFIGURE_DEPENDS
    ${PROJECT_SOURCE_DIR}/libcore/include/*.h ${PROJECT_SOURCE_DIR}/bindings/ir/*.h include/*.h)

if(SKBUILD)
    install(TARGETS covey_python LIBRARY DESTINATION covey)
    install(TARGETS covey_xla LIBRARY DESTINATION covey/lib)
    # A wheel cannot hold links, so the one copy takes the name that the loader asks for.
    install(PROGRAMS $<TARGET_FILE:covey> DESTINATION covey/lib RENAME $<TARGET_SONAME_FILE_NAME:covey>)
    install(FILES ${headers} DESTINATION covey/include)
    install(FILES ${device_library_sources} DESTINATION covey/include/covey_device_library)
    return()
endif()

# Without a wheel, PYTHONPATH=<build>/python gives the package, as links to its sources.
set(package ${PROJECT_BINARY_DIR}/python/covey)
set_target_properties(covey_python PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${package})
set_target_properties(covey_xla PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${package}/lib)
file(MAKE_DIRECTORY ${package}/include/covey_device_library ${package}/lib)
file(CREATE_LINK ${PROJECT_BINARY_DIR}/nccl ${package}/lib/nccl SYMBOLIC)
file(GLOB modules CONFIGURE_DEPENDS covey/*.py covey/*.pyi covey/py.typed)
file(GLOB subpackages CONFIGURE_DEPENDS covey/*/__init__.py)
list(TRANSFORM subpackages REPLACE "/__init__\\.py$" "")
foreach(source ${modules} ${subpackages})
    cmake_path(GET source FILENAME name)
    file(CREATE_LINK ${source} ${package}/${name} SYMBOLIC)
endforeach()
foreach(header ${headers})
    cmake_path(GET header FILENAME name)
    file(CREATE_LINK ${header} ${package}/include/${name} SYMBOLIC)
endforeach()
foreach(source ${device_library_sources})
    cmake_path(GET source FILENAME name)
    file(CREATE_LINK ${source} ${package}/include/covey_device_library/${name} SYMBOLIC)
endforeach()

# PyTorch finds the backend through the entry points of pyproject.toml, which only a wheel would otherwise have.
file(CREATE_LINK ${CMAKE_CURRENT_SOURCE_DIR}/_covey_torch ${PROJECT_BINARY_DIR}/python/_covey_torch SYMBOLIC)
set(metadata ${PROJECT_BINARY_DIR}/python/covey_build_tree-0.dist-info)
file(WRITE ${metadata}/METADATA "Metadata-Version: 2.1\nName: covey-build-tree\nVersion: 0\n")
file(WRITE ${metadata}/entry_points.txt "[torch.backends]\ncovey = _covey_torch:autoload\n")
