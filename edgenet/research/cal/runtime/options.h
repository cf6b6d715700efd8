/* What a native may read of the run's keys. The names are those of Orcc's runtime, so natives written for it compile. */
#pragma once

typedef struct {
    char *input_file; /* cal.inputs, or NULL */
    char *write_file; /* cal.output, or NULL */
    int nbLoops;      /* cal.loops */
} options_t;

extern options_t *opt;
