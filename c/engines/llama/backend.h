/* The back end of one llama.cpp context: a private instance of ggml's CPU back end. */
#ifndef PLUGIN_BACKEND_H
#define PLUGIN_BACKEND_H

#include "host/host.h"

/* Once the host has been found. It leaves a pointer to us in the host, for good. */
void follow_host_threads(void);
host_backend *start_backend(host_device *device, const char *parameters);
/* What llama.cpp asks every back end for by name; NULL for any other. */
void *backend_function(host_registry *registry, const char *name);

#endif
