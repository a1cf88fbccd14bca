/* The conversations in a cache, and so the pages that have to stay exact.
 *
 * The host chooses a token's cell, and never says whose it is or when it is freed. But a token's
 * mask shows which token it follows, and that links the cells into conversations. Each holds its
 * first page, its hot window, and the windows that ended its last few prompts, since those are the
 * places to which a user goes back. All the layers of a cache share one history.
 *
 * Cells and pages count through all the streams. */
#ifndef PLUGIN_HISTORY_H
#define PLUGIN_HISTORY_H

#include <turboquant.h>

#define PAGE TQ_PAGE_TOKENS
#define NO_CELL (-1)

typedef struct history history;

/* NULL when memory runs out. */
history *create_history(int64_t streams, int64_t stream_cells);
void destroy_history(history *h);
/* The pages that a conversation holds while it only grows, and at most. */
int64_t usual_held_pages(const history *h);
int64_t most_held_pages(const history *h);

/* A step, in this order. The calls after the first do nothing if they are repeated. */
bool begin_step(history *h, const int64_t *cells, int64_t count);
typedef bool sees_cell(const void *user, int64_t token, int64_t cell);
void link_step(history *h, sees_cell *sees, const void *user);
/* The tokens whose logits were asked for. One that follows a token with none ends a prompt. */
void end_step(history *h, const int32_t *outputs, int64_t count);

/* Forgets all but a stream's first cells, which are whole pages. */
void keep_cells(history *h, int64_t stream_index, int64_t kept);
void copy_history(history *h, int64_t from_stream, int64_t to_stream);

/* What has to travel with a cell in saved state: a set of these. */
enum { ENDS_CONVERSATION = 1, ENDS_PROMPT = 2 };
unsigned ends_at(const history *h, int64_t cell);
/* Restored cells are one conversation, until end_restoring or a step. */
void restore_cell(history *h, int64_t cell, unsigned ends);
void end_restoring(history *h);

/* Any thread may ask, between the calls above. */
bool is_held(const history *h, int64_t page);

#endif
