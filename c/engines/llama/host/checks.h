/* Holding a layout to the host's behaviour. Neither says why it gives false. */
#ifndef PLUGIN_HOST_CHECKS_H
#define PLUGIN_HOST_CHECKS_H

#include <stdbool.h>

/* Whether the objects of the host's CPU back end are as long as the layout says. */
bool cpu_has_our_layout(void);
/* For a release that we do not know: whether tensors and graphs are as we take them to be, and each
 * of ggml's calls reaches the word that we fill in for it. */
bool calls_reach_our_words(void);

#endif
