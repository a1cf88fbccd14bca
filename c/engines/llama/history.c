#include "history.h"

#include <stdlib.h>
#include <string.h>

#define KEPT_PROMPTS 3         /* of each conversation */
#define IDLE_CONVERSATIONS 8   /* keep their windows in a unified cache */
#define MOST_CONVERSATIONS 256 /* as in llama.cpp */
#define LONGEST_DRAFT 64       /* a longer run is a prompt, though all its tokens have logits */
#define PIECE 256              /* hosts cut a long prompt at multiples of this */

/* What a cell held at some time. Within this file, cells count from their stream's start. */
typedef struct token {
    int64_t time; /* counts the stream's writes; 0 for no token */
    int32_t cell, position;
} token;

typedef struct cell_record {
    int64_t time;
    int32_t position, previous; /* the cell that it follows, unless that has been written since */
    uint8_t conversation;       /* unless that entry has been made since */
    bool has_logits;
} cell_record;

typedef struct conversation {
    int64_t start_time;
    token last;
    token prompts[KEPT_PROMPTS]; /* their last tokens, the newest first */
    int64_t added;               /* by the newest step */
    bool may_go_on;              /* its newest prompt may be a piece of a longer one */
} conversation;

typedef struct stream_history {
    int64_t time, step_time; /* the second, as the newest step began */
    int64_t used_cells;
    cell_record *cells;
    bool *has_sinks, *is_held; /* for each page */
    int count;
    conversation conversations[MOST_CONVERSATIONS];
} stream_history;

typedef enum step_state { ENDED, BEGUN, LINKED } step_state;

struct history {
    tq_cache_options rule; /* in which pages start at position 0 */
    int64_t sink_tokens;
    int64_t stream_count, stream_cells;
    stream_history *streams;

    step_state state;
    int64_t *step_cells, step_count, step_room;
    int64_t restored_cell;
    unsigned restored_ends;
};

history *create_history(int64_t streams, int64_t stream_cells) {
    history *h = malloc(sizeof *h);
    if (!h) return NULL;
    *h = (history){.stream_cells = stream_cells, .restored_cell = NO_CELL};
    tq_cache_default_options(&h->rule, sizeof h->rule);
    h->sink_tokens = h->rule.sink_tokens;
    h->rule.sink_tokens = h->rule.min_tokens = 0;
    h->streams = calloc((size_t)streams, sizeof *h->streams);
    bool is_whole = h->streams != NULL;
    while (is_whole && h->stream_count < streams) {
        stream_history *s = &h->streams[h->stream_count++];
        s->cells = calloc((size_t)stream_cells, sizeof *s->cells);
        s->has_sinks = calloc((size_t)stream_cells / PAGE, sizeof(bool));
        s->is_held = calloc((size_t)stream_cells / PAGE, sizeof(bool));
        is_whole = s->cells && s->has_sinks && s->is_held;
    }
    if (is_whole) return h;
    destroy_history(h);
    return NULL;
}

void destroy_history(history *h) {
    if (!h) return;
    for (int64_t i = 0; h->streams && i < h->stream_count; i++) {
        free(h->streams[i].cells);
        free(h->streams[i].has_sinks);
        free(h->streams[i].is_held);
    }
    free(h->streams);
    free(h->step_cells);
    free(h);
}

static int64_t window_pages(const history *h) { return tq_page_due_at(&h->rule, 0) / PAGE; }
int64_t usual_held_pages(const history *h) { return window_pages(h); }
int64_t most_held_pages(const history *h) { return 1 + (1 + KEPT_PROMPTS) * window_pages(h); }

static stream_history *stream_of(const history *h, int64_t cell) {
    return &h->streams[cell / h->stream_cells];
}

static token token_at(const stream_history *s, int64_t cell) {
    return (token){s->cells[cell].time, (int32_t)cell, s->cells[cell].position};
}

static bool is_there(const stream_history *s, token t) {
    return t.time > 0 && s->cells[t.cell].time == t.time;
}

static int64_t cell_before(const stream_history *s, int64_t cell) {
    const cell_record *record = &s->cells[cell];
    const bool is_linked =
        record->previous != NO_CELL && s->cells[record->previous].time < record->time;
    return is_linked ? record->previous : NO_CELL;
}

static conversation *conversation_at(stream_history *s, int64_t cell) {
    if (cell == NO_CELL || s->cells[cell].time == 0) return NULL;
    conversation *c = &s->conversations[s->cells[cell].conversation];
    return s->cells[cell].time >= c->start_time ? c : NULL;
}

/* ---- Which pages are held ---- */

static void hold_window(const history *h, stream_history *s, token last) {
    if (!is_there(s, last)) return;
    int64_t first = last.position / PAGE;
    while (first > 0 && tq_page_due_at(&h->rule, first - 1) > last.position + 1) first--;
    for (int64_t cell = last.cell; cell != NO_CELL && s->cells[cell].position >= first * PAGE;
         cell = cell_before(s, cell)) {
        s->is_held[cell / PAGE] = true;
    }
}

static void hold_pages(history *h) {
    for (stream_history *s = h->streams; s < h->streams + h->stream_count; s++) {
        memcpy(s->is_held, s->has_sinks, (size_t)h->stream_cells / PAGE * sizeof(bool));
        for (const conversation *c = s->conversations; c < s->conversations + s->count; c++) {
            hold_window(h, s, c->last);
            for (int i = 0; i < KEPT_PROMPTS; i++) hold_window(h, s, c->prompts[i]);
        }
    }
}

bool is_held(const history *h, int64_t page) {
    return stream_of(h, page * PAGE)->is_held[page % (h->stream_cells / PAGE)];
}

static void find_sinks(const history *h, stream_history *s, int64_t page) {
    s->has_sinks[page] = false;
    for (const cell_record *r = s->cells + page * PAGE; r < s->cells + (page + 1) * PAGE; r++) {
        s->has_sinks[page] |= r->time > 0 && r->position < h->sink_tokens;
    }
}

/* ---- Conversations ---- */

static int64_t last_use(const stream_history *s, const conversation *c) {
    return is_there(s, c->last) ? c->last.time : 0;
}

/* A stream of its own holds one sequence. A unified cache may hold any number. */
static conversation *start_conversation(const history *h, stream_history *s) {
    conversation *oldest = s->conversations;
    for (conversation *c = oldest; c < s->conversations + s->count; c++) {
        if (last_use(s, c) < last_use(s, oldest)) oldest = c;
    }
    const int64_t used = last_use(s, oldest);
    const bool is_needed = used > s->step_time || (used > 0 && s->count < IDLE_CONVERSATIONS);
    const bool adds =
        s->count == 0 || (h->stream_count == 1 && is_needed && s->count < MOST_CONVERSATIONS);
    conversation *started = adds ? &s->conversations[s->count++] : oldest;
    *started = (conversation){.start_time = s->time + 1};
    return started;
}

/* The prompts that ended after the cut now end at it, since users return to the same place. */
static void go_back(conversation *c, token cut) {
    int kept = 0;
    for (int i = 0; i < KEPT_PROMPTS; i++) {
        const token end =
            c->prompts[i].time && c->prompts[i].position > cut.position ? cut : c->prompts[i];
        c->prompts[i] = (token){0};
        if (kept == 0 || c->prompts[kept - 1].time != end.time) c->prompts[kept++] = end;
    }
    c->may_go_on = false;
}

/* A token that follows the middle of a conversation has either cut it or forked from it. After a
 * cut the host has the cells that were dropped, and uses them again first. */
static conversation *conversation_for(const history *h, stream_history *s, int64_t cell,
                                      int64_t previous) {
    conversation *followed = conversation_at(s, previous), *replaced = conversation_at(s, cell);
    const token cut = previous == NO_CELL ? (token){.position = -1} : token_at(s, previous);
    if (followed && followed->last.time == cut.time) return followed;

    conversation *c;
    const bool takes_place = replaced && s->cells[cell].position > cut.position &&
                             (replaced == followed || s->cells[cell].previous == previous);
    if (takes_place && replaced->last.time <= s->step_time) {
        c = replaced;
    } else if (followed && !is_there(s, followed->last)) {
        c = followed;
    } else {
        const conversation original = followed ? *followed : (conversation){0};
        c = start_conversation(h, s);
        memcpy(c->prompts, original.prompts, sizeof c->prompts);
    }
    go_back(c, cut);
    return c;
}

static void add_token(const history *h, stream_history *s, int64_t cell, int64_t previous) {
    conversation *c = conversation_for(h, s, cell, previous);
    c->added = c->last.time > s->step_time ? c->added + 1 : 1;
    const int32_t position = previous == NO_CELL ? 0 : s->cells[previous].position + 1;
    s->cells[cell] = (cell_record){++s->time, position, (int32_t)previous,
                                   (uint8_t)(c - s->conversations), false};
    c->last = token_at(s, cell);
    if (s->used_cells <= cell) s->used_cells = cell + 1;
    if (position < h->sink_tokens || s->has_sinks[cell / PAGE]) find_sinks(h, s, cell / PAGE);
}

/* Of two prompts that end in one page, the later holds all that the earlier does. */
static void end_prompt(conversation *c) {
    const bool replaces = c->may_go_on || c->prompts[0].position / PAGE == c->last.position / PAGE;
    if (!replaces) memmove(c->prompts + 1, c->prompts, sizeof c->prompts - sizeof *c->prompts);
    c->prompts[0] = c->last;
}

/* ---- Steps ---- */

bool begin_step(history *h, const int64_t *cells, int64_t count) {
    end_restoring(h);
    if (count > h->step_room) {
        free(h->step_cells);
        h->step_cells = malloc((size_t)count * sizeof *cells);
        h->step_room = h->step_cells ? count : 0;
    }
    h->state = count > 0 && h->step_cells ? BEGUN : ENDED;
    h->step_count = count;
    if (h->state == BEGUN) memcpy(h->step_cells, cells, (size_t)count * sizeof *cells);
    return count <= h->step_room;
}

/* The newest cell that the token sees. Those of the step's later tokens have not been added yet. */
static int64_t find_previous(const history *h, int64_t index, sees_cell *sees, const void *user) {
    const int64_t own = h->step_cells[index], start = own - own % h->stream_cells;
    const int64_t before = index > 0 ? h->step_cells[index - 1] : NO_CELL;
    if (before >= start && before < start + h->stream_cells && sees(user, index, before)) {
        return before - start;
    }
    const stream_history *s = stream_of(h, own);
    int64_t newest = NO_CELL, time = 0;
    for (int64_t cell = s->used_cells; cell-- > 0 && time < s->time;) {
        if (s->cells[cell].time > time && start + cell != own && sees(user, index, start + cell)) {
            newest = cell;
            time = s->cells[cell].time;
        }
    }
    return newest;
}

void link_step(history *h, sees_cell *sees, const void *user) {
    if (h->state != BEGUN) return;
    h->state = LINKED;
    for (int64_t i = 0; i < h->stream_count; i++) h->streams[i].step_time = h->streams[i].time;
    for (int64_t i = 0; i < h->step_count; i++) {
        const int64_t cell = h->step_cells[i];
        add_token(h, stream_of(h, cell), cell % h->stream_cells, find_previous(h, i, sees, user));
    }
    hold_pages(h);
}

void end_step(history *h, const int32_t *outputs, int64_t count) {
    if (h->state != LINKED) return;
    h->state = ENDED;
    bool has_ended_prompt = false;
    for (int64_t i = 0; i < count && outputs[i] >= 0 && outputs[i] < h->step_count; i++) {
        stream_history *s = stream_of(h, h->step_cells[outputs[i]]);
        const int64_t cell = h->step_cells[outputs[i]] % h->stream_cells;
        const int64_t previous = cell_before(s, cell);
        conversation *c = conversation_at(s, cell);
        s->cells[cell].has_logits = true;
        if (!c || previous == NO_CELL) continue;
        if (!s->cells[previous].has_logits || c->added > LONGEST_DRAFT) {
            end_prompt(c);
            has_ended_prompt = true;
            c->may_go_on = c->added % PIECE == 0;
        } else {
            c->may_go_on = false;
        }
    }
    if (has_ended_prompt) hold_pages(h);
}

void keep_cells(history *h, int64_t stream_index, int64_t kept) {
    stream_history *s = &h->streams[stream_index];
    if (s->used_cells <= kept) return;
    memset(s->cells + kept, 0, (size_t)(s->used_cells - kept) * sizeof *s->cells);
    memset(s->has_sinks + kept / PAGE, 0, (size_t)(h->stream_cells - kept) / PAGE * sizeof(bool));
    s->used_cells = kept;
}

void copy_history(history *h, int64_t from_stream, int64_t to_stream) {
    end_restoring(h);
    keep_cells(h, to_stream, 0);
    const stream_history *from = &h->streams[from_stream];
    stream_history *to = &h->streams[to_stream];
    memcpy(to->cells, from->cells, (size_t)from->used_cells * sizeof *to->cells);
    memcpy(to->has_sinks, from->has_sinks, (size_t)h->stream_cells / PAGE * sizeof(bool));
    memcpy(to->conversations, from->conversations, (size_t)from->count * sizeof(conversation));
    to->time = from->time;
    to->used_cells = from->used_cells;
    to->count = from->count;
    hold_pages(h);
}

/* ---- Saved state ---- */

unsigned ends_at(const history *h, int64_t cell) {
    const stream_history *s = stream_of(h, cell);
    const int64_t time = s->cells[cell % h->stream_cells].time;
    unsigned ends = 0;
    for (const conversation *c = s->conversations; time && c < s->conversations + s->count; c++) {
        if (c->last.time == time) ends |= ENDS_CONVERSATION;
        for (int i = 0; i < KEPT_PROMPTS; i++) {
            if (c->prompts[i].time == time) ends |= ENDS_PROMPT;
        }
    }
    return ends;
}

/* State is in the order of cells, so a conversation may end before the last of them. Its window is
 * then held as that of a prompt. */
void restore_cell(history *h, int64_t cell, unsigned ends) {
    stream_history *s = stream_of(h, cell);
    const bool follows = h->restored_cell != NO_CELL && stream_of(h, h->restored_cell) == s;
    const int64_t previous = follows ? h->restored_cell % h->stream_cells : NO_CELL;
    if (!follows) s->step_time = s->time;
    if (follows && h->restored_ends & ENDS_CONVERSATION) end_prompt(conversation_at(s, previous));
    h->restored_cell = cell;
    h->restored_ends = ends;
    cell %= h->stream_cells;
    add_token(h, s, cell, previous);
    s->cells[cell].has_logits = true;
    if (ends & ENDS_PROMPT) end_prompt(conversation_at(s, cell));
}

void end_restoring(history *h) {
    if (h->restored_cell != NO_CELL) hold_pages(h);
    h->restored_cell = NO_CELL;
}
