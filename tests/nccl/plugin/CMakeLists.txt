# Plugins for each version of NCCL's tables. The newest have the default names, and lie where no search finds them.
function(add_nccl_plugin name)
    cmake_parse_arguments(plugin "" "" "SOURCES;DEFINITIONS" ${ARGN})
    add_library(${name} SHARED ${plugin_SOURCES})
    target_compile_definitions(${name} PRIVATE _GNU_SOURCE ${plugin_DEFINITIONS})
    add_dependencies(nccl_plugins ${name})
endfunction()

foreach(version RANGE 2 5)
    add_nccl_plugin(nccl-tuner-test${version} SOURCES tuner.c DEFINITIONS TUNER_VERSION=${version})
endforeach()
add_nccl_plugin(nccl-tuner SOURCES tuner.c DEFINITIONS TUNER_VERSION=6)
foreach(version RANGE 1 6)
    add_nccl_plugin(nccl-profiler-test${version} SOURCES profiler.c DEFINITIONS PROFILER_VERSION=${version})
endforeach()
add_nccl_plugin(nccl-profiler SOURCES profiler.c DEFINITIONS PROFILER_VERSION=7)
add_nccl_plugin(nccl-net-mixed SOURCES tuner.c profiler.c ../../c/plugin/socket.c
    DEFINITIONS VERSION=12 TUNER_VERSION=6 PROFILER_VERSION=7)
target_compile_definitions(nccl_plugins PRIVATE PLUGIN_FOLDER="${CMAKE_CURRENT_BINARY_DIR}")
