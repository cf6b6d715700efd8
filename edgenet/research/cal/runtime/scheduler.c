/* Runs the generated actors, with a thread for each partition. edgenet/cal/python_backend.py has the same rounds.

   program PLAN OUTCOME INPUT OUTPUT, where the file PLAN holds the numbers that `main` reads. */
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <sys/time.h>
#include <time.h>
#ifdef __linux__
#include <sys/prctl.h>
#endif

/* Idle rounds before a thread looks whether all are idle, and before it starts to sleep. */
enum { SPINS = 2000, YIELDS = 4000, SLEEP_NS = 50000, SAMPLE_US = 100 };

typedef struct {
    /* Its rounds in which something fired; and one more than the sum of those of all threads, when it last found
       nothing to fire. */
    APART _Atomic uint64_t moves, idle_at;
    APART pthread_t thread;
    int count, *members;
} Partition;

void edgenet_configure(const char *input_file, const char *write_file, int loops);

static Partition partitions[ACTORS];
static int partition_count, is_at_rest;
static APART _Atomic int is_over;
static const char *outcome_path;
static double started_s;

static double now_s(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec + now.tv_nsec * 1e-9;
}

static uint64_t all_moves(void) {
    uint64_t sum = 1;
    for (int at = 0; at < partition_count; at++) sum += partitions[at].moves;
    return sum;
}

static int round_of(Partition *own, int may_pull) {
    int fired = 0;
    for (int at = 0; at < own->count; at++)
        if (!may_pull || PULLS[own->members[at]]) fired += TURNS[own->members[at]](BURST, may_pull);
    return fired;
}

static void *work(void *given) {
    Partition *own = given;
    for (int idle = 0, busy = 0; !atomic_load_explicit(&is_over, memory_order_relaxed);) {
        int is_tired = idle >= (partition_count > 1 ? SPINS : 0);
        uint64_t before = is_tired ? all_moves() : 0;
        int fired = round_of(own, 0);
        if (!fired || ++busy >= PATIENCE) fired += round_of(own, 1), busy = 0;
        if (fired) {
            atomic_store_explicit(&own->moves, own->moves + 1, memory_order_release);
            idle = 0;
            continue;
        }
        idle += idle <= YIELDS;
        if (!is_tired) continue;
        own->idle_at = before;
        int resting = 0;
        for (int at = 0; at < partition_count; at++) resting += partitions[at].idle_at == before;
        if (resting == partition_count && all_moves() == before) is_at_rest = is_over = 1;
        else if (idle > YIELDS) nanosleep(&(struct timespec){0, SLEEP_NS}, NULL);
        else sched_yield();
    }
    return NULL;
}

#ifdef PROFILED
static uint64_t samples[ACTIONS + ACTORS];
static int64_t trace_left;

static void sample(int signal) { samples[doing]++; }

static void trace(Actor *actor, int action) {
    if (--trace_left < 0) fail("The run has more firings than a trace can hold. Give a smaller input, or --count");
    if (actor->traced == actor->trace_room) {
        actor->trace_room = 2 * actor->trace_room + 1024;
        if (!(actor->trace = realloc(actor->trace, actor->trace_room * sizeof *actor->trace))) fail("Out of memory");
    }
    actor->trace[actor->traced++] = action;
}
#endif

#define WRITE_LIST(name, count, value)                                                            \
    fprintf(file, ", \"" name "\": [");                                                           \
    for (int at = 0; at < (count); at++) fprintf(file, "%s%" PRId64, at ? "," : "", (int64_t)(value)); \
    fputs("]", file)

/* Also when a native ends the program. */
static void write_outcome(void) {
    double seconds = now_s() - started_s;
    is_over = 1;
    setitimer(ITIMER_REAL, &(struct itimerval){0}, NULL);
    FILE *file = fopen(outcome_path, "wb");
    if (!file) return;
    fprintf(file, "{\"is_at_rest\": %s, \"seconds\": %.9f", is_at_rest ? "true" : "false", seconds);
    WRITE_LIST("firings", ACTIONS, *FIRINGS[at]);
    WRITE_LIST("states", ACTORS, actors[at].state);
    WRITE_LIST("blocked", ACTORS, actors[at].blocked);
    WRITE_LIST("tokens", FIFOS, fifos[at].written - fifos[at].read);
#ifdef PROFILED
    WRITE_LIST("turns", ACTORS, actors[at].turns);
    WRITE_LIST("samples", ACTIONS + ACTORS, samples[at]);
#endif
    fputs("}\n", file);
    for (int at = 0; at < ACTORS; at++) fwrite(actors[at].trace, sizeof *actors[at].trace, actors[at].traced, file);
    fclose(file);
}

/* A second one ends the program, in case an action never does. */
static void interrupt(int number) {
    is_over = 1;
    signal(number, SIG_DFL);
}

static int64_t next_number(FILE *plan) {
    int64_t number;
    if (fscanf(plan, "%" SCNd64, &number) != 1) fail("The plan cannot be read");
    return number;
}

static void start_threads(void *(*first)(void *), int from, int to) {
    pthread_attr_t attributes;
    pthread_attr_init(&attributes);
    pthread_attr_setstacksize(&attributes, STACK_BYTES);
    for (int at = from; at < to; at++)
        if (pthread_create(&partitions[at].thread, &attributes, first, &partitions[at])) fail("A thread cannot start");
}

static void *begin(void *own) {
    start();
    for (int at = 0; at < ACTORS; at++) TURNS[at](1, 1);
    started_s = now_s();
    start_threads(work, 1, partition_count);
    work(own);
    for (int at = 1; at < partition_count; at++) pthread_join(partitions[at].thread, NULL);
    return NULL;
}

int main(int count, char **arguments) {
    FILE *plan = count == 5 ? fopen(arguments[1], "r") : NULL;
    if (!plan) fail("Only `edgenet graph run` starts this program");
#ifdef __linux__
    prctl(PR_SET_PDEATHSIG, SIGKILL);
#endif
    outcome_path = arguments[2];
    edgenet_configure(arguments[3], arguments[4], next_number(plan));
    int64_t most_traced = next_number(plan);
    for (int at = 0; at < ACTORS; at++) {
        int number = next_number(plan);
        Partition *own = &partitions[number];
        if (!(own->members = realloc(own->members, (own->count + 1) * sizeof(int)))) fail("Out of memory");
        own->members[own->count++] = at;
        partition_count = number < partition_count ? partition_count : number + 1;
        actors[at].left = next_number(plan);
    }
    for (int at = 0; at < FIFOS; at++) {
        uint32_t size = 1;
        fifos[at].capacity = next_number(plan);
        while (size < fifos[at].capacity) size *= 2;
        fifos[at].mask = size - 1;
        if (posix_memalign(&fifos[at].data, 128, (size_t)size * TOKEN_BYTES[at] + 128)) fail("Out of memory");
    }
    fclose(plan);
    signal(SIGINT, interrupt);
    signal(SIGTERM, interrupt);
#ifdef PROFILED
    is_tracing = (trace_left = most_traced) > 0;
    signal(SIGALRM, sample);
    if (!is_tracing) setitimer(ITIMER_REAL, &(struct itimerval){{0, SAMPLE_US}, {0, SAMPLE_US}}, NULL);
#endif
    started_s = now_s();
    atexit(write_outcome);
    start_threads(begin, 0, 1);
    /* From here on, signals go to the threads that work. */
    sigset_t all;
    sigfillset(&all);
    pthread_sigmask(SIG_BLOCK, &all, NULL);
    pthread_join(partitions[0].thread, NULL);
    return 0;
}
