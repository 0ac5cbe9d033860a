/* A model exported by kernport for $target on $triple. */
#ifndef ${NAME}_MODEL_H
#define ${NAME}_MODEL_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

/* An input or an output. Its elements lie in row-major order, with no gaps. */
typedef struct {
    const char *name;
    const char *dtype; /* as NumPy names it: "float32", "int64", "bool" */
    size_t rank;
    const int64_t *shape;
    size_t bytes;
} ${name}_tensor;

/* The place of each in the tables below and in the arguments of ${name}_run, and then how many. */
enum {
$input_names
    ${NAME}_INPUTS
};
enum {
$output_names
    ${NAME}_OUTPUTS
};

/* Each table ends with an entry that has no name. */
extern const ${name}_tensor ${name}_inputs[], ${name}_outputs[];

/* The weights and all working memory. One state serves one thread at a time. */
typedef struct ${name}_state ${name}_state;

/* Reads weights.bin from a path. On failure returns NULL, and points *error at the reason. */
${name}_state *${name}_open(const char *weights_path, const char **error);

/* Fills the outputs, and allocates nothing. Returns NULL, or the reason for a failure. */
const char *${name}_run(${name}_state *state, const void *const inputs[], void *const outputs[]);

void ${name}_close(${name}_state *state);

#ifdef __cplusplus
}
#endif

#endif
