/* Plays a CAL network's trace on a fake clock, in the rounds of edgenet/cal/runtime/scheduler.c. A trace has millions of
   firings, so this is in C. edgenet/plan/graphs/cal_estimate.py fills the tables. */
#include <math.h>
#include <stdint.h>
#include <stdlib.h>

typedef struct {
    int64_t actors, fifos, burst, patience;
    /* What it costs to see another thread's change to a FIFO, and to read one byte that it wrote. */
    double sync_ns, byte_ns;
    /* By actor. Its part of `trace`, and its actions, end where the next one's start. */
    const int64_t *thread, *trace_start, *first_action;
    const double *turn_ns;
    const uint16_t *trace;
    /* By action. Its moves end where the next one's start. */
    const double *action_ns;
    const int64_t *pulls, *first_move;
    /* By move: a FIFO, and the tokens that it gets; negative if they are taken. */
    const int64_t *move_fifo, *move_count;
    /* By FIFO. */
    const int64_t *writer, *reader, *capacity, *token_bytes;
} Model;

/* How far its writer and its reader have got: in truth, as they have published it, and as the other last saw that. */
typedef struct { int64_t written, read, shown_written, shown_read, seen_written, seen_read; } Fifo;
typedef struct { double now_ns; int64_t place, last, busy; int may_pull, fired, is_asleep; } Thread;

static int can_fire(const Model *m, const Fifo *fifos, int64_t action) {
    for (int64_t at = m->first_move[action]; at < m->first_move[action + 1]; at++) {
        const Fifo *f = &fifos[m->move_fifo[at]];
        int64_t count = m->move_count[at];
        if (count < 0 ? f->shown_written - f->read < -count : f->written + count - f->shown_read > m->capacity[m->move_fifo[at]])
            return 0;
    }
    return 1;
}

static int crosses(const Model *m, int64_t fifo) { return m->thread[m->writer[fifo]] != m->thread[m->reader[fifo]]; }

static void take_turn(const Model *m, Fifo *fifos, int64_t *next, Thread *own, int64_t actor) {
    int may_pull = own->may_pull;
    own->now_ns += m->turn_ns[actor];
    for (int64_t at = 0; at < m->fifos; at++) {
        Fifo *f = &fifos[at];
        if (m->reader[at] == actor && f->seen_written != f->shown_written)
            f->seen_written = f->shown_written, own->now_ns += m->sync_ns * crosses(m, at);
        if (m->writer[at] == actor && f->seen_read != f->shown_read)
            f->seen_read = f->shown_read, own->now_ns += m->sync_ns * crosses(m, at);
    }
    for (int64_t fired = 0; fired < m->burst && next[actor] < m->trace_start[actor + 1]; fired++, next[actor]++) {
        int64_t action = m->first_action[actor] + m->trace[next[actor]];
        if (!can_fire(m, fifos, action) || (m->pulls[action] && !may_pull--)) break;
        for (int64_t at = m->first_move[action]; at < m->first_move[action + 1]; at++) {
            int64_t fifo = m->move_fifo[at], count = m->move_count[at];
            *(count < 0 ? &fifos[fifo].read : &fifos[fifo].written) += llabs(count);
            if (crosses(m, fifo)) own->now_ns += m->byte_ns * llabs(count) * m->token_bytes[fifo];
        }
        own->now_ns += m->action_ns[action];
        own->fired = 1;
    }
    own->last = actor;
}

/* At the end of its turn. A thread that found nothing to do before must look again. */
static void publish(const Model *m, Fifo *fifos, Thread *threads, Thread *own) {
    for (int64_t at = 0; at < m->fifos; at++) {
        Fifo *f = &fifos[at];
        int wrote = m->writer[at] == own->last && f->shown_written != f->written;
        int read = m->reader[at] == own->last && f->shown_read != f->read;
        if (wrote) f->shown_written = f->written;
        if (read) f->shown_read = f->read;
        if ((wrote || read) && crosses(m, at)) {
            Thread *other = &threads[m->thread[wrote ? m->reader[at] : m->writer[at]]];
            other->now_ns = other->is_asleep ? fmax(other->now_ns, own->now_ns) : other->now_ns;
            other->fired = 1, other->is_asleep = 0;
        }
    }
    own->last = -1;
}

static int has_pulls(const Model *m, int64_t actor) {
    for (int64_t action = m->first_action[actor]; action < m->first_action[actor + 1]; action++)
        if (m->pulls[action]) return 1;
    return 0;
}

/* The time in nanoseconds; infinite if it stops before the trace's end. */
double replay(const Model *m) {
    Fifo *fifos = calloc(m->fifos + 1, sizeof *fifos);
    Thread *threads = calloc(m->actors, sizeof *threads);
    int64_t *next = calloc(m->actors, sizeof *next), count = 0;
    double end_ns = 0;
    for (int64_t actor = 0; actor < m->actors; actor++) {
        next[actor] = m->trace_start[actor], threads[actor].last = -1;
        count = m->thread[actor] < count ? count : m->thread[actor] + 1;
    }
    for (;;) {
        Thread *own = NULL;
        for (Thread *one = threads; one < threads + count; one++)
            if (!one->is_asleep && (!own || one->now_ns < own->now_ns)) own = one;
        if (!own) break;
        end_ns = own->now_ns;
        publish(m, fifos, threads, own);
        while (own->place < m->actors && (m->thread[own->place] != own - threads || (own->may_pull && !has_pulls(m, own->place))))
            own->place++;
        if (own->place < m->actors) {
            take_turn(m, fifos, next, own, own->place++);
            continue;
        }
        own->is_asleep = own->may_pull && !own->fired;
        own->may_pull = !own->may_pull && (!own->fired || ++own->busy >= m->patience);
        own->busy *= !own->may_pull;
        own->fired *= own->may_pull;
        own->place = 0;
    }
    for (int64_t actor = 0; actor < m->actors; actor++)
        if (next[actor] < m->trace_start[actor + 1]) end_ns = INFINITY;
    free(fifos), free(threads), free(next);
    return end_ns;
}
