/* Runs the steps that plan.h lists, each a call of one kernel in kernels.o. */
#ifndef _DEFAULT_SOURCE
#define _DEFAULT_SOURCE
#endif

#include "model.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#ifdef __linux__
#include <sys/mman.h>
#endif

/* A kernel runs a range of tasks. It returns zero unless an index in the data is out of range. */
typedef int64_t kernel(const int64_t *arguments, int64_t start, int64_t stop);

struct step {
    kernel *function;
    int64_t tasks;
    size_t first_argument;
    const char *node;
};

#include "plan.h"

enum { PAGE_BYTES = 1 << 16 }; /* A multiple of any system's page, and so of a cache line. */

struct ${name}_state {
    char *memory;
    int64_t arguments[sizeof arguments / sizeof *arguments];
    char error[512];
    char room[]; /* for the memory, at the first page's start */
};

$check

/* Any change of one word changes it, and so do nearly all others. */
static uint64_t checksum(const uint64_t *words, size_t count) {
    uint64_t sum = 0;
    for (size_t i = 0; i < count; i++) sum += words[i] * (2 * i + 1);
    return sum;
}

static const char *read_weights(const char *path, void *weights) {
    FILE *file = fopen(path, "rb");
    if (!file) return "the weights file cannot be opened";
    int whole = fread(weights, 1, WEIGHTS_BYTES, file) == WEIGHTS_BYTES && fgetc(file) == EOF;
    fclose(file);
    if (whole && checksum(weights, WEIGHTS_BYTES / 8) == WEIGHTS_CHECKSUM) return NULL;
    return "the weights file is damaged, or comes from another export";
}

static const char *set_up(${name}_state *state, const char *weights_path) {
    if (!processor_fits()) return "this processor cannot run code that was exported for $target";
    if (!state) return "there is not enough memory";
    state->memory = state->room + -(uintptr_t)state->room % PAGE_BYTES;
#ifdef MADV_HUGEPAGE
    madvise(state->memory, MEMORY_BYTES, MADV_HUGEPAGE);
#endif
    memcpy(state->arguments, arguments, sizeof arguments);
    for (const ptrdiff_t *at = addresses; *at >= 0; at++)
        state->arguments[*at] += (intptr_t)state->memory;
    return read_weights(weights_path, state->memory + WEIGHTS);
}

${name}_state *${name}_open(const char *weights_path, const char **error) {
    ${name}_state *state = calloc(1, sizeof *state + PAGE_BYTES + MEMORY_BYTES);
    const char *reason = set_up(state, weights_path);
    if (error) *error = reason;
    if (!reason) return state;
    free(state);
    return NULL;
}

const char *${name}_run(${name}_state *state, const void *const inputs[], void *const outputs[]) {
    for (size_t i = 0; ${name}_inputs[i].name; i++)
        memcpy(state->memory + input_places[i], inputs[i], ${name}_inputs[i].bytes);
    for (const struct step *step = steps; step->function; step++) {
        if (step->function(state->arguments + step->first_argument, 0, step->tasks)) {
            snprintf(state->error, sizeof state->error,
                     "an index or a length is outside its array in %s", step->node);
            return state->error;
        }
    }
    for (size_t i = 0; ${name}_outputs[i].name; i++)
        memcpy(outputs[i], state->memory + output_places[i], ${name}_outputs[i].bytes);
    return NULL;
}

void ${name}_close(${name}_state *state) { free(state); }
