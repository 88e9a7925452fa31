/* A plugin of the kind KIND that fails to start, or with ABI is of a later release. No other function may be called. */
#include <covey_plugin.h>
#include <stdlib.h>

#ifndef KIND
#define KIND tuner
#endif
#ifndef ABI
#define ABI COVEY_PLUGIN_ABI
#endif
#define NEVER(table, function) .function = (__typeof__((table).function))(void (*)(void))abort

static const char *start(const covey_plugin_host *host, void **context)
{
    (void)host, (void)context;
    return "told to fail";
}

const covey_profiler profiler = {sizeof profiler, COVEY_EVENT_ALL, NEVER(profiler, on_event)};
const covey_tuner tuner = {sizeof tuner, NEVER(tuner, choose)};
const covey_settings_provider settings = {sizeof settings, NEVER(settings, provide)};
const covey_transport_provider transport = {
    sizeof transport,       NEVER(transport, listen),  NEVER(transport, connect), NEVER(transport, accept),
    NEVER(transport, send), NEVER(transport, receive), NEVER(transport, close)};

static const covey_plugin plugin = {sizeof plugin,       ABI,          .name = "faulty", .start = start,
                                    NEVER(plugin, stop), .KIND = &KIND};

COVEY_PLUGIN_EXPORT(plugin)
